#pragma once

#include <span>
#include <string>

#include "daemon/config/options.h"

namespace rdmad::config {

// One setting. Its flag, its variable and its key in the file all come from `name`.
struct Setting {
  const char* name;
  const char* value_name;  // Null for a switch.
  const char* help;
  absl::Status (*apply)(const std::string& value, Options& options);
};

std::span<const Setting> AllSettings();

}  // namespace rdmad::config
