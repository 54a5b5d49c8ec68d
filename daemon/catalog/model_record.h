#pragma once

// The rules for runs, commits and retention, as pure functions of a model's catalog record. A
// change takes effect only if the whole record then wins a compare-and-swap, so every node sees
// one outcome for each attempt.

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "daemon/base/model_key.h"
#include "daemon/wire/peer.pb.h"

namespace rdmad::catalog {

using ModelRecord = std::shared_ptr<const wire::Model>;

// Identifies a version. Unlike a version number, it is never reused.
enum class VersionId : uint64_t {};
inline VersionId IdOf(const wire::Version& version) { return VersionId{version.parts(0).id()}; }

inline const wire::Process& HolderOf(const wire::Version& version, int rank) {
  return version.holders(static_cast<int>(version.parts(rank).holder()));
}

// "version 7 of model 'policy'"
std::string DescribeVersion(const ModelKey& key, uint64_t number);

// "version 7 of model 'policy' in namespace 'default' (run 'a')"
std::string DescribeForLog(const ModelKey& key, const std::string& run, uint64_t number);
std::string DescribeForLog(const ModelKey& key);

// Whether the version's holders have freed it, to make room or because it is beyond `keep`, so that
// only the store has it.
inline bool IsOnlyInStore(const wire::Version& version) {
  return version.durable() && version.holders(0).incarnation() == 0;
}

// Checks the indexes in a record that came over the network, or from a disk.
bool IsWellFormed(const wire::Version& version);
bool IsWellFormed(const wire::Model& record);

// "run 'a'", or "the unlabelled run".
std::string DescribeRun(const std::string& run);

// Whether rdmad chose the run's label, rather than a trainer. A model's first automatic run has an
// empty label, and later ones are "@2", "@3" and so on.
bool IsAutomatic(const std::string& run);
std::string NextAutomaticRun(const wire::Model& record);

bool IsCurrentRun(const wire::Model& record, const std::string& run);
bool SameAttempt(const wire::Attempt& a, const wire::Attempt& b);

// Null if the record has forgotten it.
const wire::Life* FindLife(const wire::Model& record, uint64_t id);

// Refuses a run that is *fenced*: a later run has replaced it, so it may never push again.
absl::Status CheckNotFenced(const wire::Model& record, const std::string& run);
// Also refuses a life that another life has replaced.
absl::Status CheckNotFenced(const wire::Model& record, const wire::Life& life);

// Refuses a fenced run, and a version number that is not above the run's highest.
absl::Status CheckMayPush(const wire::Model& record, const std::string& run, uint64_t version);

// The attempt that a push of `version` would join now. With no version, uses the run's next number.
wire::Attempt NextAttempt(const wire::Model& record, const wire::Life& life,
                          std::optional<uint64_t> version);

// OK if the attempt committed, its error if it failed or never can commit, nothing while it is
// open.
std::optional<absl::Status> OutcomeOf(const wire::Model& record, const wire::Attempt& attempt);

// Refuses a reader of a run that is fenced, and so will have no more versions.
absl::Status CheckMayFollow(const wire::Model& record, const std::string& run);

// Returns null if the version may yet come, and an error if it never will. With no `run`, looks in
// the current run.
absl::StatusOr<const wire::Version*> FindVersion(const wire::Model& record, uint64_t number,
                                                 const std::optional<std::string>& run);
const wire::Version* FindVersion(const wire::Model& record, VersionId id);

bool IsPinned(const wire::Model& record, VersionId id);

// Whether `rdmactl rm` removed the version, as opposed to retention.
bool WasRemoved(const wire::Model& record, VersionId id, uint64_t sequence);

// Whether the whole model was removed before that time, and has had no commit since.
bool WasResetBefore(const wire::Model& record, uint64_t micros);

// Says what the model has instead, for the error of a pull that timed out.
std::string ExplainAbsence(const wire::Model& record, std::optional<uint64_t> number,
                           const std::optional<std::string>& run);

// ---- Changes. Applying one twice is the same as applying it once.

// Adds a life, and makes its run the current run. That fences the lives of other runs, and the
// lives in `replaced`.
absl::Status BeginLife(wire::Model& record, const wire::Life& life,
                       const std::vector<uint64_t>& replaced);

// Merges a death or a first reader from `news` into the life with the same ID.
void AddNews(wire::Life& life, const wire::Life& news);
void AddNews(wire::Model& record, const wire::Life& news);

// Commit and Abort do nothing if the attempt already has an outcome.
void Commit(wire::Model& record, const wire::Attempt& attempt, const wire::Version& version,
            bool persistent);
void Abort(wire::Model& record, const wire::Attempt& attempt, int world_size,
           const absl::Status& cause);

// The newest durable version stays listed, whatever `keep` is, until a newer version is durable. So
// a version that retired while it was being written to the store is listed again.
void MarkDurable(wire::Model& record, const wire::Version& version);

// A pinned version does not count against `keep`, and only `rdmactl rm` removes it.
absl::Status AddPin(wire::Model& record, const wire::Model::Pin& pin);
void RemovePin(wire::Model& record, uint64_t id);

// Frees a version's memory, unless it is pinned. A durable version stays listed.
void Evict(wire::Model& record, VersionId id);

void RemoveVersion(wire::Model& record, VersionId id);

// Removes every version and fence, so that the model can start again.
void Reset(wire::Model& record, uint64_t now_micros);

}  // namespace rdmad::catalog
