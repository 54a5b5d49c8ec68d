#pragma once

// What a client, and its process, have done with each model. Calls carry this history, so that the
// daemon can tell a trainer or reader that has reconnected from one of the next job (CURRENT).
//
// A life is one execution of a training job, from its start until it exits or a rank dies. See
// docs/runs.md.

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/mutex.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::session {

// The history that all clients of a process share. Thread-safe.
class ProcessHistory {
 public:
  // A forked child starts with an empty history.
  static ProcessHistory& OfThisProcess();

  explicit ProcessHistory(uint64_t id) : id_(id) {}

  uint64_t id() const { return id_; }

 private:
  friend class ModelHistory;

  struct Model {
    uint64_t pushed_life = 0;
    uint64_t training_life = 0;   // The life of the last push that was not a publication.
    uint64_t left_life = 0;       // The life in which the process last closed a client.
    uint64_t resumed_life = 0;    // Equals `left_life` once the process has pushed in it again.
    std::vector<uint64_t> lives;  // The lives pushed in or read from, oldest first.
    uint64_t last_used = 0;
  };

  Model& Use(const v1::ModelName& name) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AddLife(const v1::ModelName& name, uint64_t life) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const uint64_t id_;
  Mutex mutex_;
  std::map<std::pair<std::string, std::string>, Model> models_ ABSL_GUARDED_BY(mutex_);
  uint64_t uses_ ABSL_GUARDED_BY(mutex_) = 0;
};

// One client's history with one model. Thread-safe.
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

  // Records that the client has closed. If the process reconnects for each push, returns the life
  // that it is expected to resume.
  std::optional<uint64_t> OnClosed();

 private:
  ProcessHistory& process_;
  const v1::ModelName name_;
  uint64_t pushed_life_ ABSL_GUARDED_BY(process_.mutex_) = 0;
  std::string pushed_run_ ABSL_GUARDED_BY(process_.mutex_);
  std::optional<v1::History::Install> installed_ ABSL_GUARDED_BY(process_.mutex_);
};

}  // namespace rdmad::session
