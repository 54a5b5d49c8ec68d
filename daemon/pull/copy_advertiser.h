#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "daemon/base/session.h"
#include "daemon/metrics/status_report.h"
#include "daemon/pull/dependencies.h"
#include "daemon/pull/pull_request.h"

namespace rdmad::pull {

// Tells the catalog about this node's finished copies, so that late readers can use them, and about
// what its readers have installed, for `rdmactl ls` and for trainers.
class CopyAdvertiser final : private Activity {
 public:
  CopyAdvertiser(const Dependencies& deps, const CopyCache& cache);

  void OnCopiesChanged(const ModelKey& key) { AnnounceSoon(key); }
  void OnInstalled(const PullRequest& stage);

  // A reader is listed from the start of a subscription or a stage until the last of those ends, or
  // for longer if it has installed a version. A stage ends with its install, even if the client
  // keeps it.
  void OnOpened(uint64_t request, const ModelKey& key, const PullRequest::Reader& reader);
  void OnEnded(SessionId session, uint64_t request);
  void OnSessionClosed(SessionId session);
  void OnModelChanged(const catalog::ModelView& view);

  // For a catalog actor that has restarted.
  void AnnounceAgain();

  // Adds the lag of each model that has a connected reader.
  void Report(metrics::StatusReport& report) const;

 private:
  struct Reader {
    wire::Holding::Reader entry;
    uint64_t sequence = 0;  // Of the version that it has installed, or zero.
    int open_requests = 0;
  };
  using Seat = std::tuple<SessionId, std::string, int>;  // A session, a group and a rank.
  struct Model {
    std::map<Seat, Reader> connected;
    std::deque<wire::Holding::Reader> departed;  // Oldest first, until their versions retire.
    std::string announced;
    std::optional<Timer> due;
  };

  Reader& Seated(const ModelKey& key, const PullRequest::Reader& reader);
  void AnnounceSoon(const ModelKey& key);
  void Announce(const ModelKey& key);

  const Dependencies& deps_;
  const CopyCache& cache_;
  std::map<ModelKey, Model> models_;
  std::map<std::pair<SessionId, uint64_t>, std::pair<ModelKey, Seat>> open_requests_;
  std::map<ModelKey, catalog::ModelRecord> records_;  // Of the models that have versions.
};

}  // namespace rdmad::pull
