#pragma once

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <ctime>
#include <fstream>

#include "common/units.h"

namespace rdmad::test {

// While this lives, the process may take only so much more memory and CPU time. Beyond the first an
// allocation throws, and beyond the second the process is killed.
class Caps {
 public:
  explicit Caps(uint64_t memory_bytes, rlim_t cpu_seconds = 20)
      : memory_(RLIMIT_DATA, DataBytes() + memory_bytes),
        time_(RLIMIT_CPU, (std::clock() / CLOCKS_PER_SEC) + cpu_seconds) {}

 private:
  class Cap {
   public:
    Cap(int resource, rlim_t most) : resource_(resource) {
      EXPECT_EQ(getrlimit(resource, &before_), 0);
      const rlimit capped = {most, before_.rlim_max};
      EXPECT_EQ(setrlimit(resource, &capped), 0);
    }
    Cap(const Cap&) = delete;
    Cap& operator=(const Cap&) = delete;
    ~Cap() { setrlimit(resource_, &before_); }

   private:
    int resource_;
    rlimit before_ = {};
  };

  static uint64_t DataBytes() {
    std::ifstream statm("/proc/self/statm");
    uint64_t pages = 0;
    for (int field = 0; field < 6; ++field) statm >> pages;
    return pages * sysconf(_SC_PAGESIZE);
  }

  Cap memory_;
  Cap time_;
};

}  // namespace rdmad::test
