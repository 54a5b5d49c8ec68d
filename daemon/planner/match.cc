#include "daemon/planner/match.h"

#include <algorithm>
#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/status.h"
#include "common/text.h"
#include "daemon/planner/scales.h"

namespace rdmad {
namespace {

constexpr size_t kMaxTypoBytes = 2;
constexpr size_t kNamesListed = 3;

// DDP, torch.compile, activation checkpointing and FSDP1 each put a word into names, at any depth.
std::string Unwrapped(const std::string& name) {
  return absl::StrReplaceAll("." + name, {{"._orig_mod", ""},
                                          {"._checkpoint_wrapped_module", ""},
                                          {"._fsdp_wrapped_module", ""},
                                          {".module", ""}});
}

bool DifferByATypo(absl::string_view a, absl::string_view b) {
  while (!a.empty() && !b.empty() && a.front() == b.front()) a = a.substr(1), b = b.substr(1);
  while (!a.empty() && !b.empty() && a.back() == b.back()) a.remove_suffix(1), b.remove_suffix(1);
  return std::max(a.size(), b.size()) <= kMaxTypoBytes;
}

std::string Suggest(const Manifest& manifest, const std::string& missing) {
  const std::string wanted = Unwrapped(missing);
  std::vector<std::string> prefixed;
  std::vector<std::string> mistyped;
  std::vector<std::string> all;
  const auto consider = [&](const std::string& name) {
    const std::string held = Unwrapped(name);
    all.push_back(Quote(name));
    if (absl::EndsWith(held, wanted) || absl::EndsWith(wanted, held)) {
      prefixed.push_back(all.back());
    } else if (DifferByATypo(held, wanted)) {
      mistyped.push_back(all.back());
    }
  };
  for (const Manifest::Tensor& tensor : manifest.tensors()) consider(tensor.spec->name);
  for (const auto& [name, target] : manifest.aliases()) consider(name);

  const std::vector<std::string>& near = prefixed.empty() ? mistyped : prefixed;
  return near.empty() ? absl::StrCat("It has ", ListSome(all, kNamesListed))
                      : absl::StrCat("Did you mean ", ListSome(near, kNamesListed), "?");
}

}  // namespace

absl::StatusOr<Matches> MatchTensors(const Manifest& manifest, const Layout& wants) {
  Matches tensors;
  std::vector<std::string> missing;
  const std::string* first_missing = nullptr;
  for (const Layout::Shard& want : wants.shards) {
    const std::optional<uint32_t> found = tensors.emplace_back(manifest.Find(want.tensor.name));
    if (!found) {
      if (first_missing == nullptr) first_missing = &want.tensor.name;
      missing.push_back(Quote(want.tensor.name));
      continue;
    }
    const TensorSpec& held = *manifest.tensors()[*found].spec;
    if (!held.SameTypeAs(want.tensor)) {
      return InvalidArgument(
          "tensor %s is %s, but it was asked for as %s; give the destination the pushed dtype and "
          "global shape",
          Quote(want.tensor.name), held.DescribeType(), want.tensor.DescribeType());
    }
  }
  // To skip everything would be to serve stale weights with no error.
  if (missing.empty() || (wants.skip_missing && missing.size() < tensors.size())) {
    RDMAD_RETURN_IF_ERROR(CheckScalesAreWanted(manifest, wants, tensors));
    return tensors;
  }
  return NotFound("it has no tensor %s. %s", ListSome(missing, kNamesListed),
                  Suggest(manifest, *first_missing));
}

}  // namespace rdmad
