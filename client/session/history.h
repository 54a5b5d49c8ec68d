#pragma once

// What a client, and its process, have done with each model. The daemon is told it with every call,
// and so knows a trainer or a reader that has reconnected from one of the next job (CURRENT).

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/mutex.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::session {

// Shared by a process's clients. Thread-safe.
class ProcessHistory {
 public:
  // A forked child starts with none of its parent's.
  static ProcessHistory& OfThisProcess();

  explicit ProcessHistory(uint64_t id) : id_(id) {}

  uint64_t id() const { return id_; }

 private:
  friend class ModelHistory;

  struct Model {
    uint64_t pushed_life = 0;
    uint64_t training_life = 0;   // The last that was not a publication's.
    uint64_t left_life = 0;       // It has closed a client that pushed in this,
    uint64_t resumed_life = 0;    // and has then pushed in this again.
    std::vector<uint64_t> lives;  // Pushed or read, oldest first.
    uint64_t last_used = 0;
  };

  Model& Use(const v1::ModelName& name) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AddLife(const v1::ModelName& name, uint64_t life) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const uint64_t id_;
  Mutex mutex_;
  std::map<std::pair<std::string, std::string>, Model> models_ ABSL_GUARDED_BY(mutex_);
  uint64_t uses_ ABSL_GUARDED_BY(mutex_) = 0;
};

// One client's, with one model. Thread-safe.
class ModelHistory {
 public:
  ModelHistory(ProcessHistory& process, v1::ModelName name)
      : process_(process), name_(std::move(name)) {}

  const v1::ModelName& name() const { return name_; }

  v1::Trainer AsTrainer() const;
  v1::History AsReader() const;

  void OnPushBegun(const v1::BeginPushResponse& begun, bool is_publication);
  void OnStaged(const v1::Staged& staged);
  void OnPinned(const v1::PinResponse& pin);
  void OnInstalled(const std::string& run, uint64_t version, uint64_t sequence);

  // Returns the life that this process will be back for, if it is one that connects for each push.
  std::optional<uint64_t> OnClosed();

 private:
  ProcessHistory& process_;
  const v1::ModelName name_;
  uint64_t pushed_life_ ABSL_GUARDED_BY(process_.mutex_) = 0;
  std::string pushed_run_ ABSL_GUARDED_BY(process_.mutex_);
  std::optional<v1::History::Install> installed_ ABSL_GUARDED_BY(process_.mutex_);
};

}  // namespace rdmad::session
