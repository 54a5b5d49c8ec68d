#pragma once

#include <deque>
#include <map>
#include <string>

#include "daemon/session.h"
#include "daemon/transfer/stage.h"

namespace rdmad {

// Keeps the catalog told of this node's finished copies, for late joiners, and of what its readers
// have installed, for `rdmactl ls`.
class HoldingBoard {
 public:
  HoldingBoard(const NodeContext& context, const StagingCache& cache)
      : context_(context), cache_(cache) {}

  void OnCopiesChanged(const ModelKey& model) { Announce(model); }
  void OnInstalled(SessionId session, const Stage& stage);
  void OnSessionClosed(SessionId session);
  void OnModelChanged(const ModelView& view);

  // For a catalog actor that has restarted.
  void AnnounceAgain();

 private:
  struct Model {
    std::map<SessionId, wire::Holding::Reader> connected;
    std::deque<wire::Holding::Reader> departed;  // Oldest first, while their versions are kept.
    std::string announced;
  };

  void Announce(const ModelKey& key);

  const NodeContext& context_;
  const StagingCache& cache_;
  std::map<ModelKey, Model> models_;
};

}  // namespace rdmad
