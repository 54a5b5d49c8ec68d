#include "client/session/history.h"

#include <algorithm>

#include "client/process/fork_safety.h"

namespace rdmad::session {
namespace {

// A job may use a new model name for every tensor of every step, so limit the history (BOUNDED).
constexpr size_t kModelsInHistory = 4096;
constexpr size_t kLivesInHistory = 16;

}  // namespace

ProcessHistory& ProcessHistory::OfThisProcess() { return process::OnePerProcess<ProcessHistory>(); }

ProcessHistory::Model& ProcessHistory::Use(const v1::ModelName& name) {
  if (models_.size() >= 2 * kModelsInHistory) {
    std::vector<uint64_t> uses;
    uses.reserve(models_.size());
    for (const auto& [key, model] : models_) uses.push_back(model.last_used);
    const auto oldest_kept = uses.end() - kModelsInHistory;
    std::ranges::nth_element(uses, oldest_kept);
    std::erase_if(models_,
                  [&](const auto& entry) { return entry.second.last_used < *oldest_kept; });
  }
  Model& model = models_[{name.name_space().empty() ? "default" : name.name_space(), name.model()}];
  model.last_used = ++uses_;
  return model;
}

void ProcessHistory::AddLife(const v1::ModelName& name, uint64_t life) {
  std::vector<uint64_t>& lives = Use(name).lives;
  if (life == 0 || std::ranges::count(lives, life) > 0) return;
  if (lives.size() == kLivesInHistory) lives.erase(lives.begin());
  lives.push_back(life);
}

v1::Trainer ModelHistory::AsTrainer() const {
  const MutexLock lock(process_.mutex_);
  v1::Trainer trainer;
  trainer.set_process(process_.id());
  const ProcessHistory::Model& model = process_.Use(name_);
  trainer.set_life(pushed_life_ != 0 ? pushed_life_ : model.pushed_life);
  trainer.set_training_life(model.training_life);
  if (pushed_life_ != 0) trainer.set_run(pushed_run_);
  return trainer;
}

v1::History ModelHistory::AsReader() const {
  const MutexLock lock(process_.mutex_);
  v1::History history;
  const std::vector<uint64_t>& lives = process_.Use(name_).lives;
  history.mutable_lives()->Add(lives.begin(), lives.end());
  if (installed_) *history.mutable_installed() = *installed_;
  return history;
}

void ModelHistory::OnPushBegun(const v1::BeginPushResponse& begun, bool is_publication) {
  const MutexLock lock(process_.mutex_);
  ProcessHistory::Model& model = process_.Use(name_);
  pushed_life_ = model.pushed_life = begun.life();
  if (!is_publication) model.training_life = begun.life();
  model.resumed_life = model.left_life == begun.life() ? begun.life() : 0;
  pushed_run_ = begun.run();
  process_.AddLife(name_, begun.life());
}

void ModelHistory::OnStaged(const v1::Staged& staged) {
  const MutexLock lock(process_.mutex_);
  process_.AddLife(name_, staged.life());
}

void ModelHistory::OnPinned(const v1::PinResponse& pin) {
  const MutexLock lock(process_.mutex_);
  process_.AddLife(name_, pin.life());
}

void ModelHistory::OnInstalled(const std::string& run, uint64_t version, uint64_t sequence) {
  const MutexLock lock(process_.mutex_);
  installed_.emplace().set_run(run);
  installed_->set_version(version);
  installed_->set_sequence(sequence);
}

std::optional<uint64_t> ModelHistory::OnClosed() {
  const MutexLock lock(process_.mutex_);
  ProcessHistory::Model& model = process_.Use(name_);
  if (pushed_life_ != 0) model.left_life = pushed_life_;
  return model.resumed_life != 0 ? std::optional(model.resumed_life) : std::nullopt;
}

}  // namespace rdmad::session
