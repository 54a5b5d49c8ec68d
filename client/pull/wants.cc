#include "client/pull/wants.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace rdmad::pull {

absl::StatusOr<Wants> Wants::Check(std::shared_ptr<const tensors::ShardSet> into, bool strict,
                                   bool any_scale_cuts) {
  Wants wants = {.everything = into == nullptr};
  wants.into = wants.everything ? std::make_shared<const tensors::ShardSet>() : std::move(into);
  RDMAD_RETURN_IF_ERROR(tensors::CheckDestinations(wants.into->shards));
  v1::Layout flags;
  flags.set_everything(wants.everything);
  flags.set_skip_missing(!strict);
  flags.set_any_scale_cuts(any_scale_cuts);
  wants.layout =
      absl::StrCat(wants.into->layout, wants.into->TiesLayout(), flags.SerializeAsString());
  return wants;
}

}  // namespace rdmad::pull
