// Gives libFuzzer the target that RDMAD_FUZZ_TARGET names, and writes that target's seeds to the
// folder in the last argument. With no target, it lists them.
#include <cstdlib>
#include <fstream>
#include <iostream>

#include "absl/strings/str_cat.h"
#include "common/environment.h"
#include "tests/fuzz/targets.h"

namespace {

void (*run)(const std::string&) = nullptr;

}  // namespace

// NOLINTNEXTLINE(readability-non-const-parameter): libFuzzer's signature.
extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  const std::string name = rdmad::GetVariable("RDMAD_FUZZ_TARGET");
  for (const rdmad::test::FuzzTarget& target : rdmad::test::ListFuzzTargets()) {
    if (name.empty()) std::cout << target.name << '\n' << std::flush;
    if (name != target.name) continue;
    run = target.run;
    for (int i = 0; const std::string& seed : target.seeds()) {
      std::ofstream(absl::StrCat((*argv)[*argc - 1], "/seed-", i++), std::ios::binary) << seed;
    }
  }
  if (run == nullptr) std::_Exit(name.empty() ? 0 : 2);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  run({reinterpret_cast<const char*>(data), size});
  return 0;
}
