#include "common/check.h"

#include <cstdio>
#include <cstdlib>

#include "absl/strings/str_format.h"

namespace rdmad {

void CheckFailed(const char* condition, const char* file, int line) {
  absl::FPrintF(stderr, "%s:%d: check failed: %s. This is a bug in rdmad.\n", file, line,
                condition);
  std::abort();
}

}  // namespace rdmad
