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

// Unlike a number, this is never reused.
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

// Whether its holders have let go of it, to make room or because it is past `keep`.
inline bool IsOnlyInStore(const wire::Version& version) {
  return version.durable() && version.holders(0).incarnation() == 0;
}

// Checks the indexes in a record that came over the network, or from a disk.
bool IsWellFormed(const wire::Version& version);
bool IsWellFormed(const wire::Model& record);

// "run 'a'", or "the unlabelled run".
std::string DescribeRun(const std::string& run);

// Whether no trainer chose that label. A model's first such run has none, and later ones are "@2",
// "@3" and so on.
bool IsAutomatic(const std::string& run);
std::string NextAutomaticRun(const wire::Model& record);

bool IsCurrentRun(const wire::Model& record, const std::string& run);
bool SameAttempt(const wire::Attempt& a, const wire::Attempt& b);

// Null if the record has forgotten it.
const wire::Life* FindLife(const wire::Model& record, uint64_t id);

// These refuse a run that a later one has fenced, and a life that another has.
absl::Status CheckNotFenced(const wire::Model& record, const std::string& run);
absl::Status CheckNotFenced(const wire::Model& record, const wire::Life& life);

// Also refuses a number that does not go forwards.
absl::Status CheckMayPush(const wire::Model& record, const std::string& run, uint64_t version);

// What a push of this version would take part in now. With no version, the run's next.
wire::Attempt NextAttempt(const wire::Model& record, const wire::Life& life,
                          std::optional<uint64_t> version);

// OK if the attempt committed, its error if it failed or never can commit, nothing while it is
// open.
std::optional<absl::Status> OutcomeOf(const wire::Model& record, const wire::Attempt& attempt);

// Refuses a reader of a run that is fenced, and so will have no more versions.
absl::Status CheckMayFollow(const wire::Model& record, const std::string& run);

// Null if it may yet come, or an error if it never will. With no run, the current one's.
absl::StatusOr<const wire::Version*> FindVersion(const wire::Model& record, uint64_t number,
                                                 const std::optional<std::string>& run);
const wire::Version* FindVersion(const wire::Model& record, VersionId id);

bool IsPinned(const wire::Model& record, VersionId id);

// Whether `rm` took it, as opposed to retention.
bool WasRemoved(const wire::Model& record, VersionId id, uint64_t sequence);

// Whether the whole model was removed before that time, and has had no commit since.
bool WasResetBefore(const wire::Model& record, uint64_t micros);

// Says what there is instead, for a pull that gave up waiting.
std::string ExplainAbsence(const wire::Model& record, std::optional<uint64_t> number,
                           const std::optional<std::string>& run);

// ---- Changes. Applying one twice is the same as applying it once.

// Adds a life, whose run becomes the current one. That fences the lives of other runs, and those
// that are listed.
absl::Status BeginLife(wire::Model& record, const wire::Life& life,
                       const std::vector<uint64_t>& replaced);

// Adds a death or a first reader to what is known of the life with that ID.
void AddNews(wire::Life& life, const wire::Life& news);
void AddNews(wire::Model& record, const wire::Life& news);

// Each does nothing if the attempt already has an outcome.
void Commit(wire::Model& record, const wire::Attempt& attempt, const wire::Version& version,
            bool persistent);
void Abort(wire::Model& record, const wire::Attempt& attempt, int world_size,
           const absl::Status& cause);

// The newest durable version stays listed, whatever `keep` is, until a newer one is durable. So a
// version that retired while it waited for the disk is listed again.
void MarkDurable(wire::Model& record, const wire::Version& version);

// A pinned version does not count against `keep`, and only `rm` takes it.
absl::Status AddPin(wire::Model& record, const wire::Model::Pin& pin);
void RemovePin(wire::Model& record, uint64_t id);

// Frees a version's memory, unless it is pinned. One that is durable stays listed.
void Evict(wire::Model& record, VersionId id);

void RemoveVersion(wire::Model& record, VersionId id);

// Removes every version and fence, so that the model can start again.
void Reset(wire::Model& record, uint64_t now_micros);

}  // namespace rdmad::catalog
