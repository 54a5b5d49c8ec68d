#pragma once

#include <deque>
#include <map>
#include <optional>
#include <string>

#include "daemon/session.h"
#include "daemon/status_report.h"
#include "daemon/transfer/stage.h"

namespace rdmad {

// Keeps the catalog told of this node's finished copies, for late joiners, and of what its readers
// have installed, for `rdmactl ls`.
class HoldingBoard final : private Activity {
 public:
  HoldingBoard(const NodeContext& context, const StagingCache& cache);

  void OnCopiesChanged(const ModelKey& key);
  void OnInstalled(SessionId session, const Stage& stage);
  void OnSessionClosed(SessionId session);
  void OnModelChanged(const ModelView& view);

  // For a catalog actor that has restarted.
  void AnnounceAgain();

  // Adds the lag of each model that has a connected reader.
  void Report(StatusReport& report) const;

 private:
  struct Reader {
    wire::Holding::Reader entry;
    Sync installed;
    uint64_t sequence = 0;  // Of that version.
  };
  struct Model {
    std::map<SessionId, Reader> connected;
    std::deque<wire::Holding::Reader> departed;  // Oldest first, while their versions are kept.
    std::string announced;
    std::optional<Timer> due;
  };

  void Announce(const ModelKey& key);

  const NodeContext& context_;
  const StagingCache& cache_;
  std::map<ModelKey, Model> models_;
  std::map<ModelKey, ModelRecord> records_;  // Of the models that have versions.
};

}  // namespace rdmad
