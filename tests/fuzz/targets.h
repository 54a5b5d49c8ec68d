#pragma once

#include <span>
#include <string>
#include <vector>

namespace rdmad::test {

// Feeds untrusted bytes to one family of parsers. Refusing them is fine. A crash, or a result
// that breaks the parser's contract, aborts.
struct FuzzTarget {
  const char* name;
  void (*run)(const std::string& input);
  std::vector<std::string> (*seeds)();  // Valid inputs, to start from.
};

std::span<const FuzzTarget> TextTargets();
std::span<const FuzzTarget> FileTargets();
std::span<const FuzzTarget> DocumentTargets();
std::span<const FuzzTarget> NodeTargets();
std::span<const FuzzTarget> PortTargets();

inline std::vector<FuzzTarget> ListFuzzTargets() {
  std::vector<FuzzTarget> all;
  for (const auto some :
       {TextTargets(), FileTargets(), DocumentTargets(), NodeTargets(), PortTargets()}) {
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

// Some targets take several strings, with this between them.
inline constexpr const char* kFuzzSeparator = "\n=====\n";

}  // namespace rdmad::test
