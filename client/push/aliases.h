#pragma once

#include <map>
#include <string>

namespace rdmad::push {

// Adds `ties`, which were found among a push's tensors, to the caller's `aliases`. An alias's
// target must be a pushed tensor, so an alias of a tied name is redirected to that name's target.
inline void AddTies(const std::map<std::string, std::string>& ties,
                    std::map<std::string, std::string>& aliases) {
  for (auto& [alias, target] : aliases) {
    if (const auto tie = ties.find(target); tie != ties.end()) target = tie->second;
  }
  std::erase_if(aliases, [](const auto& alias) { return alias.first == alias.second; });
  for (const auto& [alias, target] : ties) aliases[alias] = target;
}

}  // namespace rdmad::push
