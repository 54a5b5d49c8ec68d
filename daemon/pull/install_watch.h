#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "daemon/actor/actor.h"
#include "daemon/catalog/follower.h"
#include "daemon/catalog/view.h"
#include "daemon/pull/dependencies.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::pull {

// A validated v1::WaitInstalledRequest.
struct InstallQuery {
  ModelKey model;
  uint64_t version = 0;
  std::optional<std::string> run;  // As given, or else the client's own run.
  uint64_t process = 0;
  uint64_t pushed_life = 0;  // The last life that this process has pushed in.
  std::set<std::string> groups;
  size_t count = 0;
  absl::Duration timeout;
};

// Answers a client's WaitInstalled: follows what readers install until enough serve the version.
class InstallWatch final : public Activity {
 public:
  InstallWatch(const Dependencies& deps, InstallQuery query, Reply<v1::WaitInstalledResponse> done);

 private:
  // The readers of one group, or the readers with no group.
  struct Readers {
    std::multiset<int> sizes;  // The group's size, as each reader gave it.
    int late = 0;

    bool MayServe() const;
  };

  void Look();
  void OnView(const absl::StatusOr<catalog::ModelView>& view);
  void OnHoldings(const catalog::TopicNews& news);
  void Count(const wire::Holding& holding, int change);
  bool MayBeEnough() const;
  void FinishIfEnough();
  std::string Explain() const;
  void OnError(const absl::Status& error) override;

  const Dependencies& deps_;
  const InstallQuery query_;
  Reply<v1::WaitInstalledResponse> done_;

  std::optional<Activity> looking_;  // Owns the call that will bring the next view.
  std::optional<catalog::ModelView> view_;
  std::string run_;  // The run that the query means, in that view.
  std::shared_ptr<catalog::HoldingsByNode> holdings_;  // Null until the catalog first reports them.

  // Running counts, so that each install does not need a scan of every reader.
  std::map<std::string, Readers> by_group_;
  size_t serving_groups_ = 0;

  catalog::Follower follower_;
  Timer pause_;
  Timer deadline_;
};

}  // namespace rdmad::pull
