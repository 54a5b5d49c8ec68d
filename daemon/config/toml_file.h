#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"

namespace rdmad::config {

// A setting's value as a flag would spell it, and where it came from.
struct GivenValue {
  std::string text;
  std::string origin;
};

// Reads a flat TOML file. In keys an underscore counts as a hyphen, and lists are joined by commas.
absl::StatusOr<std::map<std::string, GivenValue>> ReadTomlFile(const std::string& path);

}  // namespace rdmad::config
