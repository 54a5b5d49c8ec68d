#pragma once

// The layout of the store, and the records in it:
//
//   CLUSTER/NAMESPACE/MODEL/version-7-ID/version.rdmad
//                                        part-00001.rdmad
//                                        shard-00001-model-00001-of-00001.safetensors
//
// A version is written under a hidden name, and is *published* by renaming its whole folder.
// Functions that return a status block.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/units.h"
#include "daemon/archive/store.pb.h"
#include "daemon/catalog/model_record.h"
#include "transports/disk/files.h"

namespace rdmad::archive {

inline constexpr int kStoreFormat = 1;

// Checksums cover blocks of this size, counted from the start of each shard.
inline constexpr uint64_t kBlockBytes = 64 * kKiB;

// Encodes any name as a single file name that is not hidden.
std::string Escape(const std::string& name);
std::string Unescape(absl::string_view escaped);

disk::Path ModelFolder(const disk::Path& root, const ModelKey& model);

// The inverse of ModelFolder. Returns nothing for a folder that rdmad did not make, or whose name
// had to be shortened.
std::optional<ModelKey> ModelOf(const disk::Path& root, const disk::Path& model_folder);

disk::Path PublishedFolder(const disk::Path& model_folder, const wire::Version& version);
disk::Path IncomingFolder(const disk::Path& model_folder, const wire::Version& version);

std::string PartRecordName(int rank);
std::string ShardFileName(int rank, size_t index, size_t count);

// Lists the parent folder, because a network file system caches the absence of a name for a while.
absl::StatusOr<bool> Exists(const disk::Path& path);

// A record appears complete and durable, or not at all. Reading checks its format and checksum.
absl::Status WriteVersionRecord(const disk::Path& folder, const wire::StoredVersion& record);
absl::Status WritePartRecord(const disk::Path& folder, int rank, const wire::StoredPart& record);
absl::StatusOr<wire::StoredVersion> ReadVersionRecord(const disk::Path& folder);
absl::StatusOr<wire::StoredPart> ReadPartRecord(const disk::Path& folder, int rank);
bool HasVersionRecord(const std::vector<std::string>& names);

absl::Status Damaged(const disk::Path& path, absl::string_view why);

// One of the folders of a model.
struct Entry {
  disk::Path path;
  bool published = false;
  uint64_t number = 0;
  catalog::VersionId id = {};
  bool stale = false;  // It is not published, and nothing in it has changed for minutes.
  // Without its documents.
  absl::StatusOr<wire::StoredVersion> record = absl::UnavailableError("it is not published");
  std::filesystem::file_time_type changed;

  bool is_unreadable() const { return published && !record.ok(); }
};

// Skips names that rdmad did not make.
absl::StatusOr<std::vector<Entry>> ListEntries(const disk::Path& model_folder);

// Hides the entries by renaming, and then deletes them, along with any that an earlier call left.
absl::Status RemoveEntries(const disk::Path& model_folder, const std::vector<disk::Path>& entries);

}  // namespace rdmad::archive
