#include <algorithm>
#include <array>
#include <map>

#include "absl/strings/str_format.h"
#include "client/pull/verification.h"
#include "client/rdmactl/commands.h"
#include "client/rdmactl/terminal.h"
#include "client/session/client_state.h"
#include "common/text.h"
#include "kernels/tensor_names.h"

namespace rdmad::ctl {
namespace {

// Maps each name, aliases included, to its dtype and shape as text, and its digest.
using Summary = std::map<std::string, std::pair<std::string, uint64_t>>;

absl::StatusOr<Summary> Summarise(session::Connection& daemon, const Arguments& arguments,
                                  uint64_t version) {
  v1::VersionQuery query;
  RDMAD_ASSIGN_OR_RETURN(*query.mutable_name(),
                         session::NameModel(arguments.connect.name_space, arguments.model));
  query.set_version(version);
  query.set_timeout_seconds(absl::ToDoubleSeconds(arguments.timeout));
  v1::Layout everything;
  everything.set_everything(true);
  RDMAD_ASSIGN_OR_RETURN(const v1::Digests sums,
                         pull::AskForDigests(daemon, query, everything.SerializeAsString()));
  if (sums.digests_size() != sums.contents().tensors_size())
    return Internal("the daemon's digests do not fit its tensors");
  Summary summary;
  for (int i = 0; const v1::Tensor& tensor : sums.contents().tensors()) {
    summary[tensor.name()] = {tensor.dtype() + FormatShape(ToDims(tensor.shape())),
                              sums.digests(i++)};
  }
  for (const v1::Alias& alias : sums.contents().aliases())
    summary[alias.name()] = summary[alias.target()];
  return summary;
}

// Renames a tensor of `before` to its name in `after`, if the names differ only by wrapper words
// such as "_orig_mod", and the match is unambiguous.
void FollowWrappers(Summary& before, const Summary& after) {
  if (std::ranges::all_of(after, [&](const auto& entry) { return before.contains(entry.first); })) {
    return;
  }
  std::map<std::string, std::array<std::vector<std::string>, 2>> by_unwrapped;
  for (const auto& [name, old] : before) by_unwrapped[Unwrapped(name)][0].push_back(name);
  for (const auto& [name, now] : after) by_unwrapped[Unwrapped(name)][1].push_back(name);
  for (const auto& [plain, names] : by_unwrapped) {
    if (names[0].size() != 1 || names[1].size() != 1) continue;
    auto entry = before.extract(names[0].front());
    entry.key() = names[1].front();
    before.insert(std::move(entry));
  }
}

}  // namespace

absl::StatusOr<Output> Diff(const Arguments& arguments) {
  RDMAD_ASSIGN_OR_RETURN(const auto daemon, session::Connection::Open(
                                                session::ChooseSocket(arguments.connect.socket)));
  const auto [from, to] = arguments.versions;
  RDMAD_ASSIGN_OR_RETURN(Summary before, Summarise(*daemon, arguments, from));
  RDMAD_ASSIGN_OR_RETURN(const Summary after, Summarise(*daemon, arguments, to));
  FollowWrappers(before, after);

  Json json = {{"model", arguments.model}, {"from", from}, {"to", to}};
  for (const char* kind : {"changed", "added", "removed", "unchanged"}) json[kind] = Json::array();
  std::vector<std::vector<std::string>> rows = {{"TENSOR", "STATE"}};
  const auto add = [&](const std::string& name, const char* kind) {
    json[kind].push_back(name);
    rows.push_back({name, kind});
  };
  for (const auto& [name, now] : after) {
    const auto old = before.extract(name);
    if (old) {
      add(name, old.mapped() == now ? "unchanged" : "changed");
    } else {
      add(name, "added");
    }
  }
  for (const auto& [name, old] : before) add(name, "removed");
  return Output{
      json,
      absl::StrFormat(
          "%s\nFrom version %d to %d of %s: %d changed, %d added, %d removed, %d unchanged.\n",
          FormatTable(rows), from, to, Quote(arguments.model), json["changed"].size(),
          json["added"].size(), json["removed"].size(), json["unchanged"].size())};
}

}  // namespace rdmad::ctl
