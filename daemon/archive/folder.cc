#include "daemon/archive/folder.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/names.h"
#include "common/status.h"
#include "common/text.h"
#include "kernels/checksum.h"
#include "transports/finding.h"

namespace rdmad::archive {
namespace {

static_assert(kChecksumVersion == 1, "stores of format 1 must still be read with this checksum");

constexpr const char* kVersionRecord = "version.rdmad";
constexpr absl::string_view kMagic = "rdmad store, format ";
constexpr absl::string_view kVersionPrefix = "version-";
constexpr absl::string_view kIncomingPrefix = ".incoming-";
constexpr absl::string_view kRemovedPrefix = ".removed-";
constexpr size_t kMaxFileNameBytes = 255;
constexpr uint64_t kMaxRecordBytes = INT32_MAX;

std::string FolderName(uint64_t number, catalog::VersionId id) {
  return absl::StrCat(kVersionPrefix, number, "-",
                      absl::Hex(static_cast<uint64_t>(id), absl::kZeroPad16));
}

uint64_t ChecksumOf(absl::string_view bytes) { return Checksum(std::as_bytes(std::span(bytes))); }

// A line of text with the format number, eight bytes of checksum, and the message.
absl::Status WriteRecord(const disk::Path& path, const google::protobuf::Message& record) {
  const std::string body = record.SerializeAsString();
  const uint64_t checksum = ChecksumOf(body);
  const std::string bytes = absl::StrCat(
      kMagic, kStoreFormat, "\n",
      absl::string_view(reinterpret_cast<const char*>(&checksum), sizeof(checksum)), body);
  const disk::Path temporary = path.string() + ".partial";
  RDMAD_ASSIGN_OR_RETURN(disk::File file, disk::File::Create(temporary));
  RDMAD_RETURN_IF_ERROR(file.Append(std::as_bytes(std::span(bytes))));
  RDMAD_RETURN_IF_ERROR(file.Sync());
  return disk::Rename(temporary, path);
}

absl::Status ReadRecord(const disk::Path& path, google::protobuf::Message& record) {
  RDMAD_ASSIGN_OR_RETURN(const disk::File file, disk::File::Open(path));
  RDMAD_ASSIGN_OR_RETURN(const std::string bytes, file.ReadAll(kMaxRecordBytes));
  auto [line, rest] = std::pair<absl::string_view, absl::string_view>(
      absl::StrSplit(bytes, absl::MaxSplits('\n', 1)));
  int format = 0;
  if (!absl::ConsumePrefix(&line, kMagic) || !absl::SimpleAtoi(line, &format) || format < 1) {
    return Damaged(path, "it is not a record of ours");
  }
  if (format > kStoreFormat) {
    return Diagnose(Problem::kStoreTooNew,
                    FailedPrecondition("'%s' has format %d, and this release reads up to %d",
                                       Printable(path.string()), format, kStoreFormat));
  }
  uint64_t checksum = 0;
  if (rest.size() < sizeof(checksum)) return Damaged(path, "it ends early");
  std::memcpy(&checksum, rest.data(), sizeof(checksum));
  rest.remove_prefix(sizeof(checksum));
  if (ChecksumOf(rest) != checksum ||
      !record.ParseFromArray(rest.data(), static_cast<int>(rest.size()))) {
    return Damaged(path, "it fails its checksum");
  }
  return absl::OkStatus();
}

bool IsStale(const disk::Path& folder) {
  constexpr std::chrono::minutes kQuietTime(5);  // Also allows for the file server's clock.
  std::vector<std::string> names = disk::ListNames(folder).value_or(std::vector<std::string>());
  names.emplace_back(".");
  return std::ranges::all_of(
      names, [&](const std::string& name) { return disk::IsOlderThan(folder / name, kQuietTime); });
}

std::optional<Entry> ParseEntry(const disk::Path& model_folder, const std::string& name) {
  absl::string_view rest = name;
  Entry entry = {.path = model_folder / name,
                 .published = !absl::ConsumePrefix(&rest, kIncomingPrefix)};
  const std::vector<absl::string_view> words = absl::StrSplit(rest, '-');
  uint64_t id = 0;
  if (words.size() != 3 || !absl::SimpleAtoi(words[1], &entry.number) ||
      !absl::SimpleHexAtoi(words[2], &id) ||
      rest != FolderName(entry.number, catalog::VersionId{id})) {
    return std::nullopt;
  }
  entry.id = catalog::VersionId{id};
  return entry;
}

}  // namespace

std::string Escape(const std::string& name) {
  std::string escaped;
  for (const char c : name) {
    const bool plain =
        absl::ascii_isalnum(c) || c == '-' || c == '_' || (c == '.' && !escaped.empty());
    absl::StrAppend(&escaped,
                    plain ? std::string(1, c) : absl::StrFormat("%%%02X", static_cast<uint8_t>(c)));
  }
  if (escaped.size() <= kMaxFileNameBytes) return escaped;
  const std::string suffix = absl::StrFormat("~%032x", FingerprintOf(name));
  return escaped.substr(0, kMaxFileNameBytes - suffix.size()) + suffix;
}

std::string Unescape(absl::string_view escaped) {
  std::string name;
  while (!escaped.empty()) {
    uint32_t byte = 0;
    const bool is_code = escaped.front() == '%' && absl::SimpleHexAtoi(escaped.substr(1, 2), &byte);
    name += is_code ? static_cast<char>(byte) : escaped.front();
    escaped.remove_prefix(std::min<size_t>(is_code ? 3 : 1, escaped.size()));
  }
  return name;
}

disk::Path ModelFolder(const disk::Path& root, const ModelKey& model) {
  return root / Escape(model.name_space) / Escape(model.model);
}

std::optional<ModelKey> ModelOf(const disk::Path& root, const disk::Path& model_folder) {
  ModelKey model = {Unescape(model_folder.parent_path().filename().string()),
                    Unescape(model_folder.filename().string())};
  const bool is_ours = CheckName("", model.name_space).ok() &&
                       CheckCompoundName("", model.model).ok() &&
                       ModelFolder(root, model) == model_folder;
  return is_ours ? std::optional(std::move(model)) : std::nullopt;
}

disk::Path PublishedFolder(const disk::Path& model_folder, const wire::Version& version) {
  return model_folder / FolderName(version.number(), catalog::IdOf(version));
}

disk::Path IncomingFolder(const disk::Path& model_folder, const wire::Version& version) {
  return model_folder /
         absl::StrCat(kIncomingPrefix, FolderName(version.number(), catalog::IdOf(version)));
}

// File names count from one, as in PyTorch's distributed checkpoints (DCP).
std::string PartRecordName(int rank) { return absl::StrFormat("part-%05d.rdmad", rank + 1); }

std::string ShardFileName(int rank, size_t index, size_t count) {
  return absl::StrFormat("shard-%05d-model-%05d-of-%05d.safetensors", rank + 1, index + 1, count);
}

absl::StatusOr<bool> Exists(const disk::Path& path) {
  RDMAD_ASSIGN_OR_RETURN(const auto names, disk::ListNames(path.parent_path()));
  return std::ranges::binary_search(names, path.filename().string());
}

absl::Status WriteVersionRecord(const disk::Path& folder, const wire::StoredVersion& record) {
  return WriteRecord(folder / kVersionRecord, record);
}

absl::Status WritePartRecord(const disk::Path& folder, int rank, const wire::StoredPart& record) {
  return WriteRecord(folder / PartRecordName(rank), record);
}

absl::StatusOr<wire::StoredVersion> ReadVersionRecord(const disk::Path& folder) {
  wire::StoredVersion record;
  absl::Status read = ReadRecord(folder / kVersionRecord, record);
  // The folder may have been published just after the first read, so read again before calling it
  // damaged.
  if (absl::IsNotFound(read) && Exists(folder).value_or(false)) {
    read = ReadRecord(folder / kVersionRecord, record);
    if (absl::IsNotFound(read) && Exists(folder).value_or(false)) {
      return Damaged(folder / kVersionRecord, "it is missing");
    }
  }
  RDMAD_RETURN_IF_ERROR(read);
  if (!catalog::IsWellFormed(record.version()))
    return Damaged(folder / kVersionRecord, "it is malformed");
  return record;
}

absl::StatusOr<wire::StoredPart> ReadPartRecord(const disk::Path& folder, int rank) {
  wire::StoredPart record;
  RDMAD_RETURN_IF_ERROR(ReadRecord(folder / PartRecordName(rank), record));
  return record;
}

bool HasVersionRecord(const std::vector<std::string>& names) {
  return std::ranges::count(names, kVersionRecord) > 0;
}

absl::Status Damaged(const disk::Path& path, absl::string_view why) {
  return Diagnose(Problem::kStoreDamaged,
                  DataLoss("'%s' is damaged: %s", Printable(path.string()), why));
}

absl::StatusOr<std::vector<Entry>> ListEntries(const disk::Path& model_folder) {
  RDMAD_ASSIGN_OR_RETURN(const auto names, disk::ListNames(model_folder));
  std::vector<Entry> entries;
  for (const std::string& name : names) {
    std::optional<Entry> entry = ParseEntry(model_folder, name);
    if (!entry) continue;
    entry->stale = !entry->published && IsStale(entry->path);
    if (entry->published) entry->record = ReadVersionRecord(entry->path);
    if (absl::IsNotFound(entry->record.status())) continue;  // It has just been removed.
    std::error_code counts_as_oldest;
    entry->changed = std::filesystem::last_write_time(entry->path, counts_as_oldest);
    if (entry->record.ok()) {
      entry->record->clear_documents();
      const wire::Version& version = entry->record->version();
      // A user's copy of a folder.
      if (PublishedFolder(model_folder, version) != entry->path) continue;
    }
    entries.push_back(*std::move(entry));
  }
  return entries;
}

absl::Status RemoveEntries(const disk::Path& model_folder, const std::vector<disk::Path>& entries) {
  absl::Status result;
  for (const disk::Path& entry : entries) {
    const absl::Status hidden =
        disk::Rename(entry, model_folder / absl::StrCat(kRemovedPrefix, entry.filename().string()));
    // NOT_FOUND: another node removed it first.
    if (!absl::IsNotFound(hidden)) result.Update(hidden);
  }
  RDMAD_ASSIGN_OR_RETURN(const auto names, disk::ListNames(model_folder));
  for (const std::string& name : names) {
    std::error_code retried_next_time;
    if (absl::StartsWith(name, kRemovedPrefix)) {
      std::filesystem::remove_all(model_folder / name, retried_next_time);
    }
  }
  return result;
}

}  // namespace rdmad::archive
