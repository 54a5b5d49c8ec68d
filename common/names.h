#pragma once

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace rdmad {

// Checks the name of a namespace, node or cluster: 1 to 255 bytes of UTF-8, with no control
// character and no slash, and neither "." nor "..". `what` names the field in the error.
absl::Status CheckName(absl::string_view what, absl::string_view name);

// As CheckName, but slashes may join several such names, as in "org/model". For models and runs.
absl::Status CheckCompoundName(absl::string_view what, absl::string_view name);

}  // namespace rdmad
