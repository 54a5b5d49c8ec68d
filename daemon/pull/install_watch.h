#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>

#include "daemon/actor/actor.h"
#include "daemon/catalog/view.h"
#include "daemon/pull/dependencies.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::pull {

// A validated v1::WaitInstalledRequest.
struct InstallQuery {
  ModelKey model;
  uint64_t version = 0;
  std::optional<std::string> run;  // As given, or else the one that the client has pushed in.
  uint64_t process = 0;
  uint64_t pushed_life = 0;  // The last that this process has pushed in.
  std::set<std::string> groups;
  size_t count = 0;
  absl::Duration timeout;
};

// Answers a client's WaitInstalled: follows what readers install until enough serve the version.
class InstallWatch final : public Activity {
 public:
  InstallWatch(const Dependencies& deps, InstallQuery query, Reply<v1::WaitInstalledResponse> done);

 private:
  void Look();
  void OnView(const absl::StatusOr<catalog::ModelView>& view);
  void OnError(const absl::Status& error) override;

  const Dependencies& deps_;
  const InstallQuery query_;
  Reply<v1::WaitInstalledResponse> done_;
  std::string waiting_for_ = "the catalog has not answered";
  Timer pause_;
  Timer deadline_;
};

}  // namespace rdmad::pull
