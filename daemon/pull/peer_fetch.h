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

// Brings the pieces of one holder, from one source at a time. It leases them from the holder, which
// places it in a line: behind a relay, or first. It leaves a relay that fails or is slow. If the
// holder is lost it tries the finished copies, then replicas, then the store. What has arrived is
// always kept.
class PeerFetch final : public Activity {
 public:
  struct Spec {
    std::shared_ptr<const FoundVersion> found;
    engine::PieceTableRef table;
    uint64_t plan_signature = 0;
    wire::Process holder;
    uint64_t line = 0;  // Equal for readers that want the same of this holder.
    std::shared_ptr<const wire::Version> base;  // That of the pieces' bases. May be null.
    std::vector<engine::StagedPiece*> pieces;   // In the order of their addresses.
    bool is_urgent = false;                     // Its pieces have further to go once they are here.
  };

  // Leases the pieces without waiting for memory.
  PeerFetch(const Dependencies& deps, Spec spec, Receiver& receiver, Reply<void> done);
  ~PeerFetch() override { feed_.ticket = engine::Feed::kNobody; }

  // Gives the pieces somewhere to go.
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

  std::unique_ptr<RemoteLease> lease_;  // With the holder. Null if that is lost.
  absl::Status failure_;                // What to report if no other source will do.
  bool holder_is_stopping_ = false;
  wire::Lease::Line line_;
  std::optional<uint64_t> ticket_;  // Until the holder has answered.
  bool awaiting_source_ = false;
  Timer late_join_;
  Timer idle_;
  std::optional<std::deque<PieceSource>> fallbacks_;

  std::optional<PieceSource> source_;
  std::optional<SlowRelayDetector> pace_;  // While that is a relay.
  Timer review_;
  wire::Offers::Wait wait_ = wire::Offers::NONE;  // What that has lately said it waits for.
  absl::Time wait_lapses_;
  uint64_t reads_started_ = 0;
  std::unique_ptr<SourceRead> read_;
  bool reads_store_ = false;
  std::map<uint64_t, std::unique_ptr<SourceRead>> draining_;

  std::map<std::pair<std::string, std::string>, v1::Route> routes_;
  std::optional<Finding> host_staging_;
  size_t missing_;  // Counted as each attempt ends.
};

}  // namespace rdmad::pull
