#pragma once

// The interface between the daemon and every way of moving bytes between nodes. The holder is the
// node that has the bytes, and the reader pulls them:
//
//   reader: channel = port.Dial()        holder: accepted = port.Accept(channel.address())
//   reader: channel.Connect(accepted.address, host)
//                                        holder: grant = port.Expose(slice)
//   reader: hold = port.Register(target); channel.Read(grant.remote, target, done)
//
// Addresses and grants travel over the control connection. Every method is thread-safe. Call those
// marked "blocks" on a worker thread. Errors carry their Problem, where it is known.
// tests/transports/conformance_test.cc checks the contract.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "transports/finding.h"
#include "transports/segment.h"

namespace rdmad {

// How long reads may make no progress before their channel fails (BOUNDED).
inline constexpr absl::Duration kDefaultStallTimeout = absl::Seconds(10);

// The most queue pairs in one verbs channel. A channel's address has room for this many.
inline constexpr int kMaxLanes = 8;

// Runs once, on a thread of the transport. It must not block, and must not own a channel or a port.
using ReadDone = absl::AnyInvocable<void(absl::Status) &&>;

// Names exposed bytes to a reader. Only the transport that made it can interpret it.
struct RemoteSlice {
  // From this offset into the slice on, the bytes lie in another registration.
  struct Boundary {
    uint64_t offset_bytes = 0;
    uint64_t address = 0;
    uint64_t key = 0;
  };

  struct Place {
    uint64_t address = 0;
    uint64_t key = 0;
    uint64_t size_bytes = UINT64_MAX;  // The distance to the next boundary.
  };

  // Returns the remote address and key of the byte that is `offset_bytes` into a read.
  Place Locate(uint64_t offset_bytes) const {
    const uint64_t at = start_bytes + offset_bytes;
    Place place = {address + at, key};
    for (const Boundary& boundary : boundaries) {
      if (boundary.offset_bytes > at) return {place.address, place.key, boundary.offset_bytes - at};
      place = {boundary.address + (at - boundary.offset_bytes), boundary.key};
    }
    return place;
  }

  uint64_t address = 0;
  uint64_t key = 0;
  std::vector<Boundary> boundaries;  // In order.

  // Set by the reader: where in the slice a read begins. One grant serves any number of reads.
  uint64_t start_bytes = 0;
};

// Keeps memory registered with a port for as long as it lives.
using Hold = std::shared_ptr<void>;

// Permission to read a slice. The slice stays readable and pinned while `hold` lives. Afterwards
// a read either fails or returns other bytes, which the reader's checksum rejects.
struct Grant {
  RemoteSlice remote;
  Hold hold;
};

// The holder's end of a channel, which serves reads while `hold` lives.
struct Accepted {
  std::string address;
  std::shared_ptr<void> hold;
};

struct ChannelInfo {
  std::string detail;  // For display, such as "MTU 1024".
  std::vector<Finding> findings;
};

// The reader's end of a connection. The first failure is final: dial again for a new one.
class Channel {
 public:
  // Aborts the reads that are still under way.
  virtual ~Channel() = default;

  // Opaque bytes for the holder's Accept.
  virtual std::string address() const = 0;

  // Call once, before any Read. `holder_host` is the host of the holder's control port. Blocks.
  virtual absl::Status Connect(const std::string& holder_address,
                               const std::string& holder_host) = 0;

  // Returns what Connect negotiated, and what the first reads showed. Blocks.
  virtual ChannelInfo Inspect() const = 0;

  // Fills `target`, which must stay registered meanwhile. Reads finish in any order. `done` never
  // runs inline, and only once nothing can write to `target` any more (PINNED). After an error,
  // `target` holds a mix of old and new bytes.
  virtual void Read(RemoteSlice source, Slice target, ReadDone done) = 0;

  // Fails the unfinished reads, and all later ones, with `cause`.
  virtual void Abort(const absl::Status& cause) = 0;
};

struct PortInfo {
  bool pins_memory() const { return chunk_bytes > 0; }

  std::string name;        // "mlx5_0:1", or "tcp". Unique among all of a node's transports.
  std::string link_layer;  // Only ports with equal link layers can reach each other.
  std::string subnet;      // Ports on the same subnet probably reach each other. Empty if unknown.
  std::string address;     // For display, such as "10.1.0.5 on eth2". May be empty.
  std::string detail;      // For display: the kind of port, and how it is set up.
  bool rdma = false;
  uint64_t chunk_bytes = 0;  // The unit of registration. Zero if Register does nothing.
  bool in_store = false;     // The port's calls wait for a file system, which can hang for ever.

  // The CPU writes the bytes that are read, so they are best checked at once, while in its cache.
  bool fills_cache = false;

  double rated_gbps = 0;  // Zero if the rating is unknown or meaningless.
  int numa_node = -1;
  std::string pci_address;  // Empty if it has none.
  int lanes = 1;            // How many parallel flows it takes to saturate the port.

  // The problem to report when a test transfer gets no answer.
  Problem silence = Problem::kNoResponse;

  // Set if the port may reach peers even though it cannot reach itself.
  bool may_fail_self_test = false;

  std::map<std::string, std::string> facts;  // For bug reports: driver, PCI ID, firmware.
  std::vector<Finding> findings;             // Findings that do not prevent the port's use.
};

// Returns whether a port or a pair of ports is so much slower than another that it is probably a
// management network.
inline bool IsFarSlower(double rated_gbps, double other_gbps) {
  return rated_gbps > 0 && 2 * rated_gbps < other_gbps;
}

// How GPU memory is registered with a NIC: as a dma-buf, or by address through nvidia_peermem.
enum class GpuDirect : uint8_t { kDmaBuf, kPeermem };

// One NIC port, the TCP stack, or the store. Channels keep their port alive.
class Port {
 public:
  virtual ~Port() = default;

  virtual const PortInfo& info() const = 0;

  // Returns facts that change, such as how much memory is registered.
  virtual std::map<std::string, std::string> Usage() const { return {}; }

  // Returns a finding if the NIC has recently had no room to register some memory.
  virtual std::optional<Finding> FindShortage() const { return std::nullopt; }

  // Returns the total time for which this node has been too busy to drive the port. A peer cannot
  // be blamed for silence in that time. Always zero if the NIC makes progress by itself.
  virtual absl::Duration TimeUnattended() const { return absl::ZeroDuration(); }

  // Returns a host name through which this node reaches its own port.
  virtual std::string LoopbackHost() const { return {}; }

  // Creates the reader's end of a channel. `lanes` is the larger of the two ports' PortInfo::lanes.
  // Blocks.
  virtual absl::StatusOr<std::unique_ptr<Channel>> Dial(int lanes) = 0;

  // Creates the holder's end of a channel, from the reader's Channel::address. Blocks.
  virtual absl::StatusOr<Accepted> Accept(const std::string& reader_address) = 0;

  // Registers a slice so that reads may fill it. A NIC has limited room, so a failure does not mean
  // that the port is broken: other memory may still register. Blocks, unless the slice is
  // registered already.
  virtual absl::StatusOr<Hold> Register(const Slice& slice) { return slice.segment; }

  // Like Register if the slice is registered already. Otherwise returns null. Never blocks.
  virtual Hold FindRegistered(const Slice& slice) { return slice.segment; }

  // Registers a slice, and lets peers read it.
  virtual absl::StatusOr<Grant> Expose(Slice slice) = 0;

  // A GPU segment may be exposed, or read into, only after this call. Success does not prove that
  // bytes will move: see gpu_probe.h. Blocks.
  virtual absl::Status RegisterGpu(const SegmentRef& /*segment*/, GpuDirect /*method*/) {
    return absl::UnavailableError("this transport moves only host memory");
  }
};

class Transport {
 public:
  // Called, on any thread, when an open port can no longer be trusted and should be reopened.
  using PortFailed = std::function<void(const absl::Status&)>;

  virtual ~Transport() = default;

  // The name in --transports.
  virtual std::string name() const = 0;

  // Lists this node's ports, usable or not, with what is known before they are opened. If there is
  // none, returns an error that says why, unless another transport reports on the node's NICs. The
  // caller retries after Problem::kLibfabricSlow. Blocks.
  virtual absl::StatusOr<std::vector<PortInfo>> Discover() = 0;

  // Opens a port. It counts as usable only after a test transfer: see probe.h. Blocks.
  virtual absl::StatusOr<std::shared_ptr<Port>> Open(const std::string& port_name,
                                                     PortFailed on_failure) = 0;
};

}  // namespace rdmad
