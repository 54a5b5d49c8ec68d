#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "daemon/pull/dependencies.h"
#include "daemon/pull/remote_lease.h"
#include "daemon/pull/slow_relay_detector.h"
#include "daemon/pull/source_read.h"

namespace rdmad::pull {

// Fetches the pieces of one holder, from one source at a time. It leases the pieces from the
// holder, which names the source: a relay, or the holder itself. It leaves a relay that fails or is
// slow. If the holder is lost, it tries finished copies, then replicas, then the store. Pieces that
// have arrived are always kept.
class PeerFetch final : public Activity {
 public:
  struct Spec {
    std::shared_ptr<const FoundVersion> found;
    engine::PieceTableRef table;
    uint64_t plan_signature = 0;
    wire::Process holder;
    uint64_t line = 0;  // Equal for readers that want the same pieces of this holder.
    std::shared_ptr<const wire::Version> base;  // The base version for deltas, or null.
    std::vector<engine::StagedPiece*> pieces;   // In the order of their addresses.
    bool is_urgent = false;                     // Its pieces must still be copied to other GPUs.
  };

  // Leases the pieces at once, without waiting for memory.
  PeerFetch(const Dependencies& deps, Spec spec, Receiver& receiver, Reply<void> done);
  ~PeerFetch() override { feed_.ticket = engine::Feed::kNobody; }

  // Starts reading into `buffer`.
  void Start(memory::BufferRef buffer);

  // By node and transport.
  const std::map<std::pair<std::string, std::string>, v1::Route>& routes() const { return routes_; }
  const std::optional<Finding>& host_staging() const { return host_staging_; }
  bool complete() const { return missing_ == 0; }

  // "node 'b' has yet to deliver 12 of 40 pieces", and the last thing that went wrong.
  std::string DescribeWait() const;

 private:
  void JoinLine();
  void Use(PieceSource source);
  void Continue();
  std::vector<engine::StagedPiece*> ListMissing(const PieceSource& source) const;
  void StartRead(const PieceSource& source, std::vector<engine::StagedPiece*> pieces);
  void OnArrived(const v1::Route& route, const std::vector<engine::StagedPiece*>& pieces);
  void OnWait(wire::Offers::Wait wait);
  wire::Offers::Wait SourceWait() const;
  void Publish();
  void OnHostStaging(const Finding& why);
  void OnReadDone(uint64_t id, const absl::Status& result);
  void SetReadAside();

  void ReviewWhenDue();
  void Review();
  void LeaveRelay(const absl::Status& why);

  void OnHolderLost(const absl::Status& why);
  void UseNextFallback();
  void ListFallbacks(const absl::StatusOr<catalog::ModelView>& view);
  void Finish(const absl::Status& result);

  const Dependencies& deps_;
  const Spec spec_;
  const PieceSource holder_;
  Receiver& receiver_;
  Reply<void> done_;
  engine::Feed& feed_;
  memory::BufferRef buffer_;

  std::unique_ptr<RemoteLease> lease_;  // On the holder's parts. Null if the holder is lost.
  absl::Status failure_;                // What to report if no other source will do.
  bool holder_is_stopping_ = false;
  wire::Lease::Line line_;
  std::optional<uint64_t> ticket_;  // Empty until the holder has answered.
  bool awaiting_source_ = false;
  Timer late_join_;
  Timer idle_;
  std::optional<std::deque<PieceSource>> fallbacks_;

  std::optional<PieceSource> source_;
  std::optional<SlowRelayDetector> pace_;  // Set while `source_` is a relay.
  Timer review_;
  wire::Offers::Wait wait_ = wire::Offers::NONE;  // What the relay last said it waits for.
  absl::Time wait_lapses_;
  uint64_t reads_started_ = 0;
  std::unique_ptr<SourceRead> read_;
  bool reads_store_ = false;
  std::map<uint64_t, std::unique_ptr<SourceRead>> draining_;

  std::map<std::pair<std::string, std::string>, v1::Route> routes_;
  std::optional<Finding> host_staging_;
  size_t missing_;  // Updated as each attempt ends.
};

}  // namespace rdmad::pull
