#include "daemon/plan/name_finder.h"

#include "common/status.h"
#include "common/text.h"
#include "kernels/tensor_names.h"

namespace rdmad::plan {

NameFinder::NameFinder(const Manifest& manifest) {
  by_unwrapped_.reserve(manifest.tensors().size());
  for (uint32_t i = 0; i < manifest.tensors().size(); ++i) {
    Add({manifest.tensors()[i].spec->name, i});
  }
  for (const auto& [alias, target] : manifest.aliases()) Add({alias, *manifest.Find(alias)});
}

absl::StatusOr<std::optional<HeldName>> NameFinder::Find(absl::string_view wanted) const {
  const auto found = by_unwrapped_.find(Unwrapped(wanted));
  if (found == by_unwrapped_.end()) return std::nullopt;
  const auto& [first, rival] = found->second;
  if (!rival) return first;
  return InvalidArgument(
      "tensor %s could be its %s or its %s, which differ only by wrappers' prefixes; push and pull "
      "under the same names",
      Quote(wanted), Quote(first.name), Quote(*rival));
}

void NameFinder::Add(HeldName held) {
  Candidates& known =
      by_unwrapped_.try_emplace(Unwrapped(held.name), Candidates{held}).first->second;
  if (known.first.tensor != held.tensor) known.rival = held.name;
}

}  // namespace rdmad::plan
