#include "client/rdmactl/protection_output.h"

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/rdmactl/terminal.h"
#include "common/text.h"

namespace rdmad::ctl {
namespace {

struct Protection {
  const char* state;
  const char* detail;
};

constexpr Protection kUnderTls = {"encrypted", "Mutual TLS"};
constexpr Protection kUnderTls13 = {"encrypted", "Mutual TLS 1.3, for weights and their keys"};
constexpr Protection kNoCertificates = {"clear", "To encrypt it, add --tls-dir"};
constexpr Protection kTurnedOff = {"clear", "To encrypt it, leave out --encrypt none"};
constexpr Protection kAllowed = {"clear", "It cannot be encrypted. --encrypt all refuses it"};
constexpr Protection kForbidden = {"refused", "It cannot be encrypted"};

Protection ProtectionOfTcp(const v1::GetStatusResponse& status) {
  if (!status.tls()) return kNoCertificates;
  return status.encrypt() == "none" ? kTurnedOff : kUnderTls13;
}

}  // namespace

Output DescribeProtection(const v1::GetStatusResponse& status, const v1::Route& route) {
  const Protection control = status.tls() ? kUnderTls : kNoCertificates;
  const Protection tcp = ProtectionOfTcp(status);
  const Protection others = status.encrypt() == "all" ? kForbidden : kAllowed;

  Output output = {.json = {{"encrypt", status.encrypt()}}};
  std::vector<std::vector<std::string>> rows = {{"BETWEEN NODES", "PROTECTION", "DETAIL"}};
  for (const auto& [way, protection] :
       {std::pair("control", control), {"tcp", tcp}, {"rdma", others}, {"store", others}}) {
    output.json[way] = protection.state;
    rows.push_back({way, protection.state, protection.detail});
  }
  output.text = "\n" + FormatTable(rows);
  output.json["route"] = nullptr;
  if (!route.transport().empty()) {
    const std::string state = (route.transport() == "tcp" ? tcp : others).state;
    output.json["route"] = state;
    absl::StrAppend(&output.text, "With --encrypt ", Printable(status.encrypt()),
                    ", weights on the route below are ", state == "clear" ? "NOT encrypted" : state,
                    ".\n");
  }
  return output;
}

}  // namespace rdmad::ctl
