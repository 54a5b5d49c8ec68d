#pragma once

#include <string>

namespace rdmad::inline base {

// A model within its namespace, or one group of that model's subscribers.
struct ModelKey {
  std::string name_space;
  std::string model;
  std::string group;

  auto operator<=>(const ModelKey&) const = default;
};

}  // namespace rdmad::inline base
