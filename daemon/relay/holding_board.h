#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "daemon/session.h"
#include "daemon/status_report.h"
#include "daemon/transfer/stage.h"

namespace rdmad {

// Keeps the catalog told of this node's finished copies, for late joiners, and of what its readers
// have installed, for `rdmactl ls` and for trainers.
class HoldingBoard final : private Activity {
 public:
  HoldingBoard(const NodeContext& context, const StagingCache& cache);

  void OnCopiesChanged(const ModelKey& key) { AnnounceSoon(key); }
  void OnInstalled(const Stage& stage);

  // A reader is listed from the start of a subscription or a stage, and goes with the last of those
  // unless it has installed. A stage ends with its install, even if the client keeps it.
  void OnOpened(uint64_t request, const ModelKey& key, const Stage::Reader& reader);
  void OnEnded(SessionId session, uint64_t request);
  void OnSessionClosed(SessionId session);
  void OnModelChanged(const ModelView& view);

  // For a catalog actor that has restarted.
  void AnnounceAgain();

  // Adds the lag of each model that has a connected reader.
  void Report(StatusReport& report) const;

 private:
  struct Reader {
    wire::Holding::Reader entry;
    uint64_t sequence = 0;  // Of the version that it has installed, or zero.
    int open_requests = 0;
  };
  using Seat = std::tuple<SessionId, std::string, int>;  // With a group and a rank in it.
  struct Model {
    std::map<Seat, Reader> connected;
    std::deque<wire::Holding::Reader> departed;  // Oldest first, while their versions are kept.
    std::string announced;
    std::optional<Timer> due;
  };

  Reader& Seated(const ModelKey& key, const Stage::Reader& reader);
  void AnnounceSoon(const ModelKey& key);
  void Announce(const ModelKey& key);

  const NodeContext& context_;
  const StagingCache& cache_;
  std::map<ModelKey, Model> models_;
  std::map<std::pair<SessionId, uint64_t>, std::pair<ModelKey, Seat>> open_requests_;
  std::map<ModelKey, ModelRecord> records_;  // Of the models that have versions.
};

}  // namespace rdmad
