#include "daemon/planner/match.h"

#include <string>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"

namespace rdmad {
namespace {

// Wrappers such as DDP and torch.compile put a prefix before every name, on either side.
std::string Suggest(const Manifest& manifest, const std::string& missing) {
  std::vector<std::string> near;
  std::vector<std::string> all;
  for (const Manifest::Tensor& tensor : manifest.tensors()) {
    const std::string& name = tensor.spec->name;
    all.push_back(Quote(name));
    if (absl::EndsWith(name, "." + missing) || absl::EndsWith(missing, "." + name)) {
      near.push_back(all.back());
    }
  }
  if (all.empty()) return "It has no tensors at all";
  return near.empty() ? absl::StrCat("It has ", ListSome(all, 3))
                      : absl::StrCat("Did you mean ", ListSome(near, 3), "?");
}

}  // namespace

absl::StatusOr<std::vector<uint32_t>> MatchTensors(const Manifest& manifest, const Layout& wants) {
  std::vector<uint32_t> tensors;
  std::vector<std::string> missing;
  const std::string* first_missing = nullptr;
  for (const Layout::Shard& want : wants.shards) {
    const std::optional<uint32_t> found = manifest.Find(want.tensor.name);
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
    tensors.push_back(*found);
  }
  if (first_missing == nullptr) return tensors;
  return NotFound("it has no tensor %s. %s", ListSome(missing, 3),
                  Suggest(manifest, *first_missing));
}

}  // namespace rdmad
