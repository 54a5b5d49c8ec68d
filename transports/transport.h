#pragma once

// The interface between the daemon and every way of moving bytes between nodes. A reader pulls:
//
//   reader: channel = port.Dial()        holder: accepted = port.Accept(channel.address())
//   reader: channel.Connect(accepted.address, host)
//                                        holder: grant = port.Expose(slice)
//   reader: port.Register(target); channel.Read(grant.remote, target, done)
//
// Addresses and grants travel over the control connection. Every method is thread-safe. Those
// marked "blocks" belong on a worker. tests/transports/conformance_test.cc holds the contract.

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "transports/segment.h"

namespace rdmad {

// How long reads may make no progress before their channel fails (BOUNDED).
inline constexpr absl::Duration kDefaultStallTimeout = absl::Seconds(10);

// Runs once, on a thread of the transport. It must not block, or own a channel or a port.
using ReadDone = absl::AnyInvocable<void(absl::Status) &&>;

// Names exposed bytes to a reader. Only the transport that made it can interpret it.
struct RemoteSlice {
  uint64_t address = 0;
  uint64_t key = 0;
};

// Permission to read a slice. The slice stays readable and pinned while `hold` lives. Afterwards
// a read either fails or returns other bytes, which the reader's checksum rejects.
struct Grant {
  RemoteSlice remote;
  std::shared_ptr<void> hold;
};

// The holder's end of a channel, which serves reads while `hold` lives.
struct Accepted {
  std::string address;
  std::shared_ptr<void> hold;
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

  // What Connect negotiated, for people: "MTU 1024".
  virtual std::string Describe() const = 0;

  // Fills `target`, whose segment must be registered. Reads finish in any order. `done` never
  // runs inline, and only once nothing can write to `target` any more (PINNED). After an error,
  // `target` holds a mix of old and new bytes.
  virtual void Read(RemoteSlice source, Slice target, ReadDone done) = 0;

  // Fails the unfinished reads, and all later ones, with `cause`.
  virtual void Abort(const absl::Status& cause) = 0;
};

struct PortInfo {
  std::string name;        // "mlx5_0:1", or "tcp".
  std::string link_layer;  // Only ports with equal link layers can reach each other.
  std::string subnet;      // Ports with equal subnets probably can. Empty if unknown.
  std::string detail;      // For people: address, GID, MTU.
};

// One NIC port, or the TCP stack. Channels keep their port alive.
class Port {
 public:
  virtual ~Port() = default;

  virtual const PortInfo& info() const = 0;

  // A host name through which this node reaches its own port.
  virtual std::string LoopbackHost() const { return {}; }

  // Each of these blocks. Register is cheap from the second time on.
  virtual absl::StatusOr<std::unique_ptr<Channel>> Dial() = 0;
  virtual absl::StatusOr<Accepted> Accept(const std::string& reader_address) = 0;
  virtual absl::Status Register(const SegmentRef& segment) = 0;
  virtual absl::StatusOr<Grant> Expose(Slice slice) = 0;
};

class Transport {
 public:
  // Called, on any thread, when an open port can no longer be trusted and should be opened anew.
  using PortFailed = std::function<void(const absl::Status&)>;

  virtual ~Transport() = default;

  // As in --transports.
  virtual std::string name() const = 0;

  // The names of this node's ports, or why there is none. Blocks.
  virtual absl::StatusOr<std::vector<std::string>> Discover() = 0;

  // An open port is not yet a usable one: see probe.h. Blocks.
  virtual absl::StatusOr<std::shared_ptr<Port>> Open(const std::string& port_name,
                                                     PortFailed on_failure) = 0;
};

}  // namespace rdmad
