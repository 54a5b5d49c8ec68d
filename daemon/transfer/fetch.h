#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "daemon/transfer/rail_round.h"
#include "daemon/transfer/version_search.h"

namespace rdmad {

class StoreRound;

// Brings the pieces of one holder, in rounds. Each takes the route that the link offers then, and
// lasts until that route has no rail left. What has arrived is kept. If the holder is gone, the
// pieces come from the store.
class Fetch final : public Activity {
 public:
  struct Spec {
    std::shared_ptr<const FoundVersion> found;
    std::shared_ptr<const void> plan;
    wire::Process holder;
    std::vector<StagedPiece*> pieces;  // Must outlive the fetch.
  };

  // Leases the pieces at once.
  Fetch(const NodeContext& context, Spec spec, Receiver& receiver, Reply<void> done);
  ~Fetch() override;

  // Gives the pieces somewhere to go.
  void Start(SegmentRef segment);

  const std::map<std::string, v1::Route>& routes() const { return routes_; }  // By transport.
  const std::string& host_staging() const { return host_staging_; }
  bool complete() const { return missing_ == 0; }

  // "node 'b' has yet to deliver 12 of 40 pieces", and the last thing that went wrong.
  std::string DescribeWait() const;

 private:
  void FindRoute();
  void StartRound(Route route);
  void OnPieceDone(const v1::Route& route, StagedPiece& piece, bool intact);
  void OnError(const absl::Status& error) override;
  void Finish(const absl::Status& result);

  const NodeContext& context_;
  const Spec spec_;
  Receiver& receiver_;
  Reply<void> done_;
  std::unique_ptr<RemoteLease> lease_;  // Null if the holder is gone.
  SegmentRef segment_;
  std::unique_ptr<RailRound> rail_round_;
  std::unique_ptr<StoreRound> store_round_;
  std::map<std::string, v1::Route> routes_;
  std::string host_staging_;
  size_t missing_;
  absl::Status trouble_;  // What ended the last round.
  int fruitless_rounds_ = 0;
  Timer pause_;
};

}  // namespace rdmad
