#pragma once

#include <string>

#include "absl/strings/string_view.h"

namespace rdmad::config {

// The setting that someone who typed this most likely meant, or "" if none is near.
std::string NearestSetting(absl::string_view typed);

}  // namespace rdmad::config
