#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "absl/time/time.h"
#include "daemon/base/model_key.h"
#include "daemon/wire/peer.pb.h"

// What actors tell the monitor. docs/monitoring.md says what each name means.

namespace rdmad::metrics {

enum class Phase : uint8_t {
  // Of a push.
  kAllocate,
  kSnapshot,
  kCommit,
  kPersist,
  // Of a pull.
  kWait,
  kPlan,
  kTransfer,
  kInstall,
  // One batch of a transfer.
  kRead,
};
inline constexpr auto kPhaseNames = std::to_array(
    {"allocate", "snapshot", "commit", "persist", "wait", "plan", "transfer", "install", "read"});

enum class Retry : uint8_t { kPiece, kRoute, kSource, kPull };
inline constexpr auto kRetryNames = std::to_array({"piece", "route", "source", "pull"});

enum class Ending : uint8_t { kPushCommitted, kPushFailed, kPullStaged, kPullFailed };
inline constexpr size_t kEndings = 4;

inline const char* NameOf(Phase phase) { return kPhaseNames.at(static_cast<size_t>(phase)); }

// Identifies one sync: a version's journey from its trainer to its readers.
struct Sync {
  ModelKey model;
  std::string run;
  uint64_t version = 0;

  static Sync Of(const ModelKey& model, const wire::Version& version) {
    return {model, version.run(), version.number()};
  }
  bool operator==(const Sync&) const = default;
};

struct Span {
  Phase phase = Phase::kRead;
  std::string track;  // Whose work it was: "push of rank 3".
  absl::Time start;   // In the runtime's time.
  absl::Time end;
  uint64_t bytes = 0;
};

}  // namespace rdmad::metrics
