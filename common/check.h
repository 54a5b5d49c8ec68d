#pragma once

namespace rdmad {

[[noreturn]] void CheckFailed(const char* condition, const char* file, int line);

}  // namespace rdmad

// Stops the process on a bug of our own. No input may be able to trip one (ALONE).
#define RDMAD_CHECK(condition) \
  ((condition) ? static_cast<void>(0) : ::rdmad::CheckFailed(#condition, __FILE__, __LINE__))
