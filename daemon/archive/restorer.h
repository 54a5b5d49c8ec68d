#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/archive/dependencies.h"
#include "daemon/archive/folder.h"

namespace rdmad::archive {

// Adds to the catalog every persisted version that it lacks, and retries until that succeeds.
// Pushes must wait for this, or they would start the model anew, and so retire everything in the
// store.
class Restorer final : public Activity {
 public:
  using Found = std::map<ModelKey, std::vector<Entry>>;

  Restorer(const Dependencies& deps, std::function<void(const Found&)> on_restored);

  // Empty once it has finished.
  const std::string& waiting_for() const { return waiting_for_; }

 private:
  void Scan();
  void Restore(const Found& found);

  const Dependencies& deps_;
  const std::function<void(const Found&)> on_restored_;
  std::string waiting_for_ = "restoring versions from the store";
  Timer pause_;
};

// Restores one model, from a listing of its folder.
void RestoreModel(const Dependencies& deps, const ModelKey& model, std::vector<Entry> entries,
                  Reply<catalog::ModelRecord> reply);

}  // namespace rdmad::archive
