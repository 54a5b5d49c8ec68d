#pragma once

// The rules for runs, commits and retention, as pure functions of a model's catalog record. A
// change takes effect only if the whole record then wins a compare-and-swap, so every node sees
// one outcome for each attempt.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "daemon/wire/peer.pb.h"

namespace rdmad {

// A model within its namespace, or one group of that model's subscribers.
struct ModelKey {
  std::string name_space;
  std::string model;
  std::string group;

  auto operator<=>(const ModelKey&) const = default;
};

using ModelRecord = std::shared_ptr<const wire::Model>;

// Unlike a number, this is never reused.
enum class VersionId : uint64_t {};
inline VersionId IdOf(const wire::Version& version) { return VersionId{version.parts(0).id()}; }

inline const wire::Process& HolderOf(const wire::Version& version, int rank) {
  return version.holders(static_cast<int>(version.parts(rank).holder()));
}

// "version 7 of model 'policy'"
std::string DescribeVersion(const ModelKey& key, uint64_t number);

// Checks the indexes in a record that came over the network, or from a disk.
bool IsWellFormed(const wire::Version& version);
bool IsWellFormed(const wire::Model& record);

bool IsCurrentRun(const wire::Model& record, const std::string& run);
bool SameAttempt(const wire::Attempt& a, const wire::Attempt& b);

// Refuses a run that a later one has fenced, and a number that does not go forwards.
absl::Status CheckMayPush(const wire::Model& record, const std::string& run, uint64_t version);

// What a push of this version would take part in now. With no version, the run's next.
wire::Attempt NextAttempt(const wire::Model& record, const std::string& run,
                          std::optional<uint64_t> version);

// OK if the attempt committed, its error if it failed or never can commit, nothing while it is
// open.
std::optional<absl::Status> OutcomeOf(const wire::Model& record, const wire::Attempt& attempt);

// The version that a pull means, null if it may yet come, or an error if it never will.
absl::StatusOr<const wire::Version*> FindVersion(const wire::Model& record,
                                                 std::optional<uint64_t> number,
                                                 const std::optional<std::string>& run);
const wire::Version* FindVersion(const wire::Model& record, VersionId id);

// Whether `rm` took it, as opposed to retention.
bool WasRemoved(const wire::Model& record, VersionId id, uint64_t sequence);

// Whether the whole model was removed before that time, and has had no commit since.
bool WasResetBefore(const wire::Model& record, uint64_t micros);

// Says what there is instead, for a pull that gave up waiting.
std::string ExplainAbsence(const wire::Model& record, std::optional<uint64_t> number);

// ---- Changes. Applying one twice is the same as applying it once.

// Makes `run` the current one, which fences the one before.
absl::Status EnterRun(wire::Model& record, const std::string& run);

// Each does nothing if the attempt already has an outcome.
void Commit(wire::Model& record, const wire::Attempt& attempt, const wire::Version& version,
            int keep);
void Abort(wire::Model& record, const wire::Attempt& attempt, int world_size,
           const absl::Status& cause);

void Retire(wire::Model& record, VersionId id);
void RemoveVersion(wire::Model& record, VersionId id);

// Removes every version and fence, so that the model can start again.
void Reset(wire::Model& record, uint64_t now_micros);

}  // namespace rdmad
