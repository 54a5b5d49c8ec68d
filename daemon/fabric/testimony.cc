#include "daemon/fabric/testimony.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "common/host_port.h"
#include "common/text.h"

namespace rdmad::fabric {
namespace {

// Empty if the witness reached `address`.
std::string ErrorAt(const wire::CalledBack& answer, const std::string& address) {
  const auto attempt =
      std::ranges::find(answer.attempts(), address, &wire::CalledBack::Attempt::address);
  return attempt == answer.attempts().end() ? "it saw this node at another address"
                                            : attempt->error();
}

}  // namespace

size_t Testimony::CountReaching(const std::string& address) const {
  return std::ranges::count_if(
      answers_, [&](const auto& entry) { return ErrorAt(entry.second, address).empty(); });
}

std::string Testimony::Best(std::vector<std::string> preferred) const {
  for (const auto& [witness, answer] : answers_) {
    // The last attempt may be at an address that this node did not give: the source address that
    // the witness saw.
    if (answer.attempts().empty()) continue;
    const std::string& seen = answer.attempts().rbegin()->address();
    if (HostPort::Parse(seen).ok()) preferred.push_back(seen);
  }
  return std::ranges::max(preferred, {},
                          [this](const std::string& address) { return CountReaching(address); });
}

std::optional<Finding> Testimony::Complaint(const std::string& address) const {
  std::vector<std::string> witnesses;
  std::string first_error;
  for (const auto& [witness, answer] : answers_) {
    const std::string error = ErrorAt(answer, address);
    if (error.empty()) continue;
    if (witnesses.empty()) first_error = error;
    witnesses.push_back(Quote(witness));
  }
  if (witnesses.empty()) return std::nullopt;
  return Finding{
      Problem::kAddressUnreachable,
      absl::StrFormat("%s %s cannot reach this node at %s%s (%s)",
                      witnesses.size() == 1 ? "node" : "nodes", ListSome(witnesses), address,
                      IsLoopbackAddress(address) ? ", which is loopback" : "", first_error)};
}

bool Testimony::Condemns(const std::string& address) const {
  const size_t reached = CountReaching(address);
  const size_t failed = answers_.size() - reached;
  // A witness that reaches a loopback address is on this machine, so its success says nothing for
  // the others.
  return failed > (IsLoopbackAddress(address) ? 0 : reached);
}

bool IsLoopbackAddress(const std::string& address) {
  const std::string host = HostPort::Parse(address).value_or(HostPort()).host;
  return absl::StartsWith(host, "127.") || host == "::1" || host == "localhost";
}

}  // namespace rdmad::fabric
