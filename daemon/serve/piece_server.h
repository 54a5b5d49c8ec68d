#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "daemon/actor/actor.h"
#include "daemon/metrics/status_report.h"
#include "daemon/serve/relay_tree.h"
#include "daemon/serve/stream.h"

namespace rdmad::serve {

// The serving side of a transfer. As a holder, it leases parts to readers, and places the readers
// in the relay tree. As a holder or a relay, it has a Stream for each list of pieces that a peer is
// reading.
class PieceServer final : public Actor {
 public:
  explicit PieceServer(const Dependencies& deps);

  void Lease(const wire::Process& from, wire::Lease request, Reply<wire::Response> reply);
  void Read(const wire::Process& from, wire::Read request, Reply<wire::Response> reply);
  void Digest(const wire::Process& from, wire::Digest request, Reply<wire::Response> reply);

  void OnMembersChanged(const catalog::MembersRef& members);
  void Drain() { draining_ = true; }
  void Report(Reply<metrics::StatusReport> reply);

 private:
  using Key = std::pair<std::string, uint64_t>;  // A node, and an ID that it chose.

  struct OpenLease {
    wire::Process reader;
    parts::LeaseRef parts;
    std::optional<uint64_t> line;
    uint64_t sent_bytes = 0;  // By the lease's closed streams.
    bool idle = false;
    Timer expiry;
  };

  struct OpenStream {
    wire::Process reader;
    Key lease;
    absl::Time since;
    size_t pieces = 0;
    std::unique_ptr<Stream> stream;
    Timer expiry;
  };

  absl::Status AdmitReader() const;
  absl::Status AdmitStream(const std::string& node, size_t pieces) const;
  void Renew(const Key& key, const wire::Lease& request, Reply<wire::Response> reply);
  void SetIdle(const Key& key, bool idle);
  void EndLease(const Key& key, bool complete);
  absl::Status Open(const wire::Process& from, uint64_t id, wire::Read::Open open);
  void Close(const Key& key);

  const Dependencies deps_;
  Stream::Shared shared_;
  std::map<Key, OpenLease> leases_;
  // Remembered so that a delayed request cannot revive an ended lease.
  std::map<Key, Timer> ended_leases_;
  std::map<Key, OpenStream> streams_;
  std::map<std::string, size_t> pieces_by_node_;  // In each node's open streams.
  size_t pieces_ = 0;
  RelayTree relay_tree_;
  bool draining_ = false;
};

}  // namespace rdmad::serve
