#pragma once

// The interface between the daemon and every way of moving bytes between nodes. A reader pulls:
//
//   reader: channel = port.Dial()        holder: accepted = port.Accept(channel.address())
//   reader: channel.Connect(accepted.address, host)
//                                        holder: grant = port.Expose(slice)
//   reader: hold = port.Register(target); channel.Read(grant.remote, target, done)
//
// Addresses and grants travel over the control connection. Every method is thread-safe. Those
// marked "blocks" belong on a worker. Errors carry their Problem, where it is known.
// tests/transports/conformance_test.cc holds the contract.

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

inline constexpr int kMaxLanes = 8;

// Runs once, on a thread of the transport. It must not block, or own a channel or a port.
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
    uint64_t size_bytes = UINT64_MAX;  // To the next boundary.
  };

  // Of the byte that lies that far into a read.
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

  // The reader's to set: where in the slice a read begins. One grant serves any number of reads.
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
  std::string detail;  // For people: "MTU 1024".
  std::vector<Finding> findings;
};

// The reader's end of a connection. The first failure is final: dial again for a new one.
class Channel {
 public:
  // Aborts the reads that are still under way.
  virtual ~Channel() = default;

  // Opaque bytes for the holder's Accept.
  virtual std::string address() const = 0;

  // Call once, before any Read. `holder_host` is where the holder's control port answered. Blocks.
  virtual absl::Status Connect(const std::string& holder_address,
                               const std::string& holder_host) = 0;

  // What Connect negotiated, and what the first reads showed. Blocks.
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
  std::string subnet;      // Ports with equal subnets probably can. Empty if unknown.
  std::string address;     // For people: "10.1.0.5 on eth2". May be empty.
  std::string detail;      // For people: what it is, and how it is set up.
  bool rdma = false;
  uint64_t chunk_bytes = 0;  // What it registers a segment in. Zero if Register does nothing.
  bool in_store = false;     // Its calls wait for a file system, which can hang for good.
  bool fills_cache = false;  // The CPU writes what is read, so it is best checked there and then.
  double rated_gbps = 0;     // Zero if it is unknown, or known to mean nothing.
  int numa_node = -1;
  std::string pci_address;  // Empty if it has none.
  int lanes = 1;            // How many flows it takes to fill the port.

  // What it means when a test transfer gets no answer.
  Problem silence = Problem::kNoResponse;

  // Set if the port may reach peers even though it cannot reach itself.
  bool may_fail_self_test = false;

  std::map<std::string, std::string> facts;  // For bug reports: driver, PCI ID, firmware.
  std::vector<Finding> findings;             // Those that do not keep it from being used.
};

// Whether a port or pair is so much slower than another that it is probably for management.
inline bool IsFarSlower(double rated_gbps, double other_gbps) {
  return rated_gbps > 0 && 2 * rated_gbps < other_gbps;
}

// How a NIC is given a GPU's memory: as a descriptor, or by address through nvidia_peermem.
enum class GpuDirect : uint8_t { kDmaBuf, kPeermem };

// One NIC port, the TCP stack, or the store. Channels keep their port alive.
class Port {
 public:
  virtual ~Port() = default;

  virtual const PortInfo& info() const = 0;

  // Facts that change, such as how much is registered.
  virtual std::map<std::string, std::string> Usage() const { return {}; }

  // Set if it has lately had no room for some memory.
  virtual std::optional<Finding> FindShortage() const { return std::nullopt; }

  // How long in all this node has been too busy to drive the port. A peer's silence meanwhile says
  // nothing. It stays zero where the NIC drives itself.
  virtual absl::Duration TimeUnattended() const { return absl::ZeroDuration(); }

  // A host name through which this node reaches its own port.
  virtual std::string LoopbackHost() const { return {}; }

  // Each of these blocks. `lanes` is the larger of the two ports'.
  virtual absl::StatusOr<std::unique_ptr<Channel>> Dial(int lanes) = 0;
  virtual absl::StatusOr<Accepted> Accept(const std::string& reader_address) = 0;

  // Lets reads fill a slice. A NIC has room for only so much, so a failure says nothing of the
  // port: it may well take other memory. Blocks, unless the slice is registered already.
  virtual absl::StatusOr<Hold> Register(const Slice& slice) { return slice.segment; }

  // The same if it would not block, and otherwise null.
  virtual Hold FindRegistered(const Slice& slice) { return slice.segment; }

  // Lets peers read a slice, which it registers.
  virtual absl::StatusOr<Grant> Expose(Slice slice) = 0;

  // A segment on a GPU may be exposed, or read into, only after this. Success is no proof that
  // bytes will move: see gpu_probe.h. Blocks.
  virtual absl::Status RegisterGpu(const SegmentRef& /*segment*/, GpuDirect /*method*/) {
    return absl::UnavailableError("this transport moves only host memory");
  }
};

class Transport {
 public:
  // Called, on any thread, when an open port can no longer be trusted and should be opened anew.
  using PortFailed = std::function<void(const absl::Status&)>;

  virtual ~Transport() = default;

  // As in --transports.
  virtual std::string name() const = 0;

  // This node's ports, usable or not, with what is known before they are opened. Having none is
  // an error that says why, unless another transport speaks for the node's NICs. Blocks. After
  // Problem::kLibfabricSlow, it is called again.
  virtual absl::StatusOr<std::vector<PortInfo>> Discover() = 0;

  // An open port is not yet a usable one: see probe.h. Blocks.
  virtual absl::StatusOr<std::shared_ptr<Port>> Open(const std::string& port_name,
                                                     PortFailed on_failure) = 0;
};

}  // namespace rdmad
