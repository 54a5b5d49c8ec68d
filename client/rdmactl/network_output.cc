#include "client/rdmactl/network_output.h"

#include <algorithm>
#include <map>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "client/rdmactl/terminal.h"
#include "common/text.h"

namespace rdmad::ctl {
namespace {

using Rows = std::vector<std::vector<std::string>>;

constexpr size_t kMessagesShown = 3;
constexpr size_t kPortsShown = 3;

size_t IndexOf(std::vector<std::string>& names, const std::string& name) {
  if (std::ranges::count(names, name) == 0) names.push_back(name);
  return static_cast<size_t>(std::ranges::find(names, name) - names.begin());
}

// Codes are too wide for a table, so each gets a letter.
std::string Cell(const v1::Rail& pair, const v1::Route& route, std::vector<std::string>& codes) {
  if (!pair.usable()) {
    const size_t index = IndexOf(codes, pair.findings().empty() ? "" : pair.findings(0).code());
    return {static_cast<char>('a' + (index % 26))};
  }
  const bool used = std::ranges::any_of(route.rails(), [&](const v1::Rail& rail) {
    return rail.port() == pair.port() && rail.peer_port() == pair.peer_port();
  });
  return used ? "USED" : "ok";
}

}  // namespace

Json AsJson(const v1::Finding& finding) {
  return {{"code", finding.code()},
          {"severity", finding.severity()},
          {"message", finding.message()},
          {"consequence", finding.consequence()},
          {"fix", finding.fix()}};
}

Json AsJson(const v1::Rail& rail) {
  return {{"transport", rail.transport()},
          {"port", rail.port()},
          {"peer_port", rail.peer_port()},
          {"usable", rail.usable()},
          {"detail", rail.detail()},
          {"bytes", rail.bytes()},
          {"bytes_per_second", rail.bytes_per_second()},
          {"findings", AsJson(rail.findings())}};
}

Json AsJson(const v1::Route& route) {
  return {{"transport", route.transport()},
          {"reason", route.reason()},
          {"fallback_cause", route.fallback_cause()},
          {"rails", AsJson(route.rails())},
          {"findings", AsJson(route.findings())}};
}

Json AsJson(const Device& device) {
  return {
      {"name", device.name()},
      {"transport", device.transport()},
      {"usable", device.usable()},
      {"rdma", device.rdma()},
      {"detail", device.detail()},
      {"facts", std::map<std::string, std::string>(device.facts().begin(), device.facts().end())},
      {"tried", std::vector<std::string>(device.tried().begin(), device.tried().end())},
      {"findings", AsJson(device.findings())}};
}

std::string FormatDevices(const v1::ListDevicesResponse& response) {
  Rows rows = {{"DEVICE", "TRANSPORT", "USABLE", "DETAIL"}};
  for (const Device& device : response.devices()) {
    rows.push_back(
        {device.name(), device.transport(), device.usable() ? "yes" : "no", device.detail()});
  }
  return response.devices().empty() ? "No devices.\n" : FormatTable(rows);
}

std::string FormatSettings(const v1::ListDevicesResponse& response) {
  Rows rows = {{"SETTING", "IN FORCE", "ON"}};
  for (const char* fact :
       {"traffic_class", "service_level", "pkey", "queue_pairs", "relaxed_ordering"}) {
    std::map<std::string, std::vector<std::string>> ports_by_value;
    for (const Device& device : response.devices()) {
      const auto found = device.facts().find(fact);
      if (found != device.facts().end()) ports_by_value[found->second].push_back(device.name());
    }
    for (const auto& [value, ports] : ports_by_value) {
      rows.push_back(
          {absl::StrReplaceAll(fact, {{"_", "-"}}), value, ListSome(ports, kPortsShown)});
    }
  }
  return rows.size() == 1 ? "" : "\n" + FormatTable(rows);
}

void FindingList::Add(const std::string& subject,
                      const google::protobuf::RepeatedPtrField<v1::Finding>& seen) {
  for (const v1::Finding& finding : seen) Add(subject, finding);
}

void FindingList::Add(const std::string& subject, const v1::Finding& finding) {
  auto kind =
      std::ranges::find(kinds_, finding.code(), [](const Kind& k) { return k.first.code(); });
  if (kind == kinds_.end()) kind = kinds_.insert(kind, {finding});
  auto& messages = kind->subjects_by_message;
  auto same = std::ranges::find(messages, finding.message(), [](const auto& m) { return m.first; });
  if (same == messages.end()) same = messages.insert(same, {finding.message(), {}});
  if (!subject.empty()) same->second.push_back(subject);
}

bool FindingList::Has(const std::string& code) const {
  return std::ranges::any_of(kinds_, [&](const Kind& kind) { return kind.first.code() == code; });
}

std::string FindingList::Format() const {
  std::string text;
  for (const char* severity : {"error", "warning", "note"}) {
    for (const auto& [first, messages] : kinds_) {
      if (first.severity() != severity) continue;
      absl::StrAppend(&text, "\n", severity, " [", Printable(first.code()), "]\n");
      for (size_t i = 0; i < std::min(messages.size(), kMessagesShown); ++i) {
        const auto& [message, subjects] = messages[i];
        absl::StrAppend(&text, "  ", Printable(ListSome(subjects)), subjects.empty() ? "" : ": ",
                        Printable(message), "\n");
      }
      if (messages.size() > kMessagesShown) {
        absl::StrAppend(&text, "  and ", messages.size() - kMessagesShown, " more; see --json\n");
      }
      absl::StrAppend(&text, "  Consequence: ", Printable(first.consequence()),
                      "\n  Fix: ", Printable(first.fix()), "\n");
    }
  }
  return text;
}

std::string FormatMatrix(const v1::TestPeerResponse& response) {
  std::vector<std::string> transports;
  std::vector<std::string> codes;
  for (const v1::Rail& pair : response.pairs()) IndexOf(transports, pair.transport());
  std::string text;
  for (const std::string& transport : transports) {
    std::vector<std::string> ours;
    std::vector<std::string> heading = {transport + " from the peer's"};
    Rows rows;
    for (const v1::Rail& pair : response.pairs()) {
      if (pair.transport() != transport) continue;
      const size_t row = IndexOf(ours, pair.port());
      const size_t column = IndexOf(heading, pair.peer_port());
      rows.resize(ours.size());
      for (std::vector<std::string>& cells : rows) cells.resize(heading.size());
      rows[row][0] = "  to " + pair.port();
      rows[row][column] = Cell(pair, response.route(), codes);
    }
    rows.insert(rows.begin(), heading);
    absl::StrAppend(&text, "\n", FormatTable(rows));
  }
  for (size_t i = 0; i < codes.size(); ++i) {
    absl::StrAppendFormat(&text, "%s%c: %s\n", i == 0 ? "\n" : "", 'a' + (i % 26),
                          Printable(codes[i]));
  }
  return text;
}

}  // namespace rdmad::ctl
