#include "client/rdmactl/store_records.h"

#include <google/protobuf/unknown_field_set.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "client/rdmactl/input_file.h"
#include "common/status.h"
#include "common/text.h"

namespace rdmad::ctl {
namespace {

// Copied from daemon/archive/store.proto, because clients do not link the daemon's code. Its field
// numbers never change.
constexpr absl::string_view kRecordHeading = "rdmad store, format 1\n";
constexpr int kStoredVersionVersion = 3;
constexpr int kVersionParts = 3;
constexpr int kStoredPartFiles = 2;

// Returns the values of a string or message field, or nullopt if `message` does not parse.
std::optional<std::vector<std::string>> ReadField(absl::string_view message, int number) {
  google::protobuf::UnknownFieldSet fields;
  if (message.size() > INT32_MAX ||
      !fields.ParseFromArray(message.data(), static_cast<int>(message.size()))) {
    return std::nullopt;
  }
  std::vector<std::string> values;
  for (int i = 0; i < fields.field_count(); ++i) {
    const google::protobuf::UnknownField& field = fields.field(i);
    if (field.number() == number &&
        field.type() == google::protobuf::UnknownField::TYPE_LENGTH_DELIMITED) {
      values.emplace_back(field.length_delimited());
    }
  }
  return values;
}

// Returns nullopt if the record is absent or unreadable. The caller then goes by the files' names.
std::optional<std::vector<std::string>> ReadRecordField(const std::filesystem::path& path,
                                                        int number) {
  const absl::StatusOr<Mapping> file = MapFile(path);
  if (!file.ok()) return std::nullopt;
  absl::string_view bytes = TextOf(*file);
  constexpr size_t kChecksumBytes = sizeof(uint64_t);
  if (!absl::ConsumePrefix(&bytes, kRecordHeading) || bytes.size() < kChecksumBytes) {
    return std::nullopt;
  }
  return ReadField(bytes.substr(kChecksumBytes), number);
}

int CountStoredRanks(const std::filesystem::path& folder) {
  const auto version = ReadRecordField(folder / "version.rdmad", kStoredVersionVersion);
  const auto parts =
      version && !version->empty() ? ReadField(version->front(), kVersionParts) : std::nullopt;
  return parts ? static_cast<int>(parts->size()) : 0;
}

}  // namespace

absl::StatusOr<std::set<int>> CheckStoreRecords(const std::filesystem::path& folder,
                                                const std::set<std::string>& files) {
  const int ranks = CountStoredRanks(folder);
  std::set<int> idle_ranks;
  for (int rank = 1;; ++rank) {
    const std::string record = absl::StrFormat("part-%05d.rdmad", rank);
    const auto written = ReadRecordField(folder / record, kStoredPartFiles);
    if (!written) {
      if (rank > ranks) return idle_ranks;
      const std::string prefix = absl::StrFormat("shard-%05d-", rank);
      const auto next = files.lower_bound(prefix);
      if (next != files.end() && absl::StartsWith(*next, prefix)) continue;
      return NotFound("it is a version of %d ranks, but lacks %s and %s*; get every rank's files",
                      ranks, record, prefix);
    }
    if (written->empty()) idle_ranks.insert(rank);
    for (const std::string& name : *written) {
      if (files.contains(name)) continue;
      return NotFound("it lacks %s, which %s lists; get every rank's files", Quote(name), record);
    }
  }
}

}  // namespace rdmad::ctl
