// The `ls` and `describe` commands.

#include <algorithm>
#include <map>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "client/rdmactl/ask.h"
#include "client/rdmactl/model_config.h"
#include "client/rdmactl/network_output.h"
#include "client/rdmactl/terminal.h"
#include "client/session/client_state.h"
#include "common/text.h"

namespace rdmad::ctl {
namespace {

using Row = std::vector<std::string>;

constexpr size_t kListed = 3;  // How many items one cell of a table shows.

template <typename Texts>
std::vector<std::string> ToVector(const Texts& texts) {
  return {texts.begin(), texts.end()};
}

// "45s", "12m", "3h" or "9d"
std::string FormatAge(double seconds) {
  const absl::Duration age = absl::Seconds(seconds);
  if (age < absl::Minutes(2)) return absl::StrCat(absl::ToInt64Seconds(age), "s");
  if (age < absl::Hours(2)) return absl::StrCat(absl::ToInt64Minutes(age), "m");
  const int64_t hours = absl::ToInt64Hours(age);
  return hours < 48 ? absl::StrCat(hours, "h") : absl::StrCat(hours / 24, "d");
}

Json ReadersAsJson(const v1::VersionInfo& info) {
  Json readers = Json::array();
  for (const v1::VersionInfo::Reader& reader : info.readers()) {
    readers.push_back({{"node", reader.node()},
                       {"client", reader.client()},
                       {"group", reader.group()},
                       {"rank", reader.rank()},
                       {"connected", reader.connected()},
                       {"age_seconds", reader.age_seconds()}});
  }
  return readers;
}

// "2 on node-b, 8 in replica-3"
std::string ReadersAsText(const v1::VersionInfo& info) {
  std::map<std::string, int> counts;
  for (const v1::VersionInfo::Reader& reader : info.readers()) {
    ++counts[reader.group().empty() ? " on " + reader.node() : " in " + reader.group()];
  }
  std::vector<std::string> items;
  items.reserve(counts.size());
  for (const auto& [where, count] : counts) items.push_back(absl::StrCat(count, where));
  return ListSome(items, kListed);
}

Json RetiredAsJson(const v1::VersionInfo& info) {
  return {{"namespace", info.name_space()},
          {"model", info.model()},
          {"version", info.version()},
          {"run", info.run()},
          {"readers", ReadersAsJson(info)}};
}

Json KeptAsJson(const v1::VersionInfo& info) {
  Json json = RetiredAsJson(info);
  json.update({{"tensors", info.tensors()},
               {"bytes", info.bytes()},
               {"world_size", info.world_size()},
               {"nodes", ToVector(info.nodes())},
               {"relays", ToVector(info.relays())},
               {"fetching", ToVector(info.fetching())},
               {"folder", info.folder()},
               {"age_seconds", info.age_seconds()},
               {"pinned", info.pinned()},
               {"over", info.over()}});
  return json;
}

Row RetiredAsRow(const v1::VersionInfo& info) {
  Row row = {info.name_space(), info.model(), absl::StrCat(info.version()), OrDash(info.run())};
  row.insert(row.end(), 5, "-");
  row.insert(row.end(), {"retired", "-", "-", ReadersAsText(info)});
  return row;
}

Row KeptAsRow(const v1::VersionInfo& info) {
  const char* unpinned = info.over() ? "over" : "kept";
  return {info.name_space(),
          info.model(),
          absl::StrCat(info.version()),
          OrDash(info.run()),
          absl::StrCat(info.tensors()),
          FormatBytes(info.bytes()),
          absl::StrCat(info.world_size()),
          info.folder().empty() ? "no" : "yes",
          FormatAge(info.age_seconds()),
          info.pinned() ? "pinned" : unpinned,
          OrDash(ListSome(ToVector(info.nodes()), kListed)),
          OrDash(ListSome(ToVector(info.relays()), kListed)),
          OrDash(ReadersAsText(info))};
}

Json UnreadableAsJson(const v1::UnreadableVersion& info) {
  return {{"namespace", info.name().name_space()},
          {"model", info.name().model()},
          {"version", info.version()},
          {"folder", info.folder()},
          {"finding", AsJson(info.finding())}};
}

Row UnreadableAsRow(const v1::UnreadableVersion& info) {
  Row row = {info.name().name_space(), info.name().model(), absl::StrCat(info.version())};
  row.insert(row.end(), 6, "-");
  row.insert(row.end(),
             {info.finding().code() == "store-damaged" ? "damaged" : "unreadable", "-", "-", "-"});
  return row;
}

std::string VersionsAsText(const v1::ListVersionsResponse& listed, bool with_namespaces) {
  std::vector<Row> rows;
  for (const v1::VersionInfo& info : listed.retired()) rows.push_back(RetiredAsRow(info));
  for (const v1::VersionInfo& info : listed.versions()) rows.push_back(KeptAsRow(info));
  for (const auto& info : listed.unreadable()) rows.push_back(UnreadableAsRow(info));
  if (rows.empty()) return "No versions.\n";
  std::ranges::stable_sort(rows, {}, [](const Row& row) { return std::tie(row[0], row[1]); });
  rows.insert(rows.begin(), {"NAMESPACE", "MODEL", "VERSION", "RUN", "TENSORS", "SIZE", "RANKS",
                             "STORED", "AGE", "STATE", "NODES", "RELAYS", "READERS"});
  for (Row& row : rows) {
    if (!with_namespaces) row.erase(row.begin());
  }
  return FormatTable(rows);
}

}  // namespace

absl::StatusOr<Output> ListVersions(const Arguments& arguments) {
  const std::string& name_space = arguments.connect.name_space;
  v1::ListVersionsRequest request;
  RDMAD_ASSIGN_OR_RETURN(*request.mutable_name(),
                         arguments.model.empty() ? session::NameNamespace(name_space)
                                                 : session::NameModel(name_space, arguments.model));
  request.set_all_namespaces(arguments.all);
  RDMAD_ASSIGN_OR_RETURN(const auto listed, Ask<v1::ListVersionsResponse>(arguments, request));
  Json json = {{"versions", Json::array()},
               {"retired", Json::array()},
               {"unreadable", Json::array()},
               {"warning", listed.warning()}};
  for (const v1::VersionInfo& info : listed.versions())
    json["versions"].push_back(KeptAsJson(info));
  for (const v1::VersionInfo& info : listed.retired())
    json["retired"].push_back(RetiredAsJson(info));
  std::string text = VersionsAsText(listed, arguments.all);
  FindingList findings;
  for (const v1::UnreadableVersion& info : listed.unreadable()) {
    json["unreadable"].push_back(UnreadableAsJson(info));
    findings.Add(absl::StrCat("version ", info.version(), " of ", Quote(info.name().model())),
                 info.finding());
  }
  if (!listed.unreadable().empty()) absl::StrAppend(&text, findings.Format());
  if (!listed.warning().empty()) absl::StrAppend(&text, "\n", listed.warning(), "\n");
  return Output{json, text};
}

absl::StatusOr<Output> Describe(const Arguments& arguments) {
  RDMAD_ASSIGN_OR_RETURN(Client client, Client::Connect(arguments.connect));
  RDMAD_ASSIGN_OR_RETURN(const VersionContents contents,
                         client.Describe(arguments.model, {.version = arguments.version,
                                                           .timeout = arguments.timeout,
                                                           .run = arguments.run,
                                                           .observer = true}));
  Json json = {{"model", arguments.model},    {"version", contents.version},
               {"run", contents.run},         {"tensors", Json::array()},
               {"aliases", contents.aliases}, {"metadata", contents.metadata}};
  std::vector<Row> rows = {{"TENSOR", "DTYPE", "SHAPE", "SIZE"}};
  uint64_t total_bytes = 0;
  for (const auto& [name, dtype, shape] : contents.tensors) {
    const std::string type(DTypeName(dtype));
    const uint64_t bytes = ByteCount(dtype, Box::Whole(shape));
    total_bytes += bytes;
    json["tensors"].push_back(
        {{"name", name}, {"dtype", type}, {"shape", shape}, {"bytes", bytes}});
    rows.push_back({name, type, FormatShape(ToDims(shape)), FormatBytes(bytes)});
  }
  std::string text = FormatTable(rows) + "\n";
  for (const auto& [alias, target] : contents.aliases) {
    absl::StrAppend(&text, Quote(alias), " is an alias of ", Quote(target), ".\n");
  }
  std::map<std::string, std::string> metadata = contents.metadata;
  for (const auto& [name, config] : TakeConfigFiles(metadata)) {
    absl::StrAppend(&text, "It comes with ", name, " (", FormatBytes(config.size()), ").\n");
  }
  for (const auto& [key, value] : metadata) {
    absl::StrAppend(&text, "Metadata ", Quote(key), " is ", Quote(value), ".\n");
  }
  absl::StrAppendFormat(&text, "Version %d of %s%s: %s, %s.\n", contents.version,
                        Quote(arguments.model),
                        contents.run.empty() ? "" : ", run " + Quote(contents.run),
                        FormatCount(contents.tensors.size(), "tensor"), FormatBytes(total_bytes));
  return Output{json, text};
}

}  // namespace rdmad::ctl
