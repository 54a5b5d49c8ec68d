#include "client/wants.h"

namespace rdmad::internal {

absl::StatusOr<Wants> Wants::Check(std::optional<absl::Span<const Shard>> into, bool strict) {
  Wants wants = {.everything = !into};
  RDMAD_ASSIGN_OR_RETURN(wants.shards, CheckDestinations(into.value_or(absl::Span<const Shard>())));
  RDMAD_ASSIGN_OR_RETURN(wants.layout, SerialiseLayout(wants.shards, {}));
  wants.home = ChooseHome(wants.shards);
  v1::Layout flags;
  flags.set_everything(wants.everything);
  flags.set_skip_missing(!strict);
  flags.AppendToString(&wants.layout);  // Messages laid end to end are read as one.
  return wants;
}

}  // namespace rdmad::internal
