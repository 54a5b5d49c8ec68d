#include "client/pull/wants.h"

#include <utility>

namespace rdmad::pull {

absl::StatusOr<Wants> Wants::Check(std::shared_ptr<Destination> into, bool strict) {
  if (into == nullptr) into = std::make_shared<Destination>(nullptr);
  RDMAD_ASSIGN_OR_RETURN(auto layout, into->GetLayout(strict));
  return Wants{std::move(into), std::move(layout)};
}

}  // namespace rdmad::pull
