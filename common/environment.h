#pragma once

#include <cstdlib>
#include <string>

namespace rdmad {

// An environment variable. Unset and empty are the same, as templates often leave them empty.
inline std::string GetVariable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): set only at start.
  return value == nullptr ? "" : value;
}

}  // namespace rdmad
