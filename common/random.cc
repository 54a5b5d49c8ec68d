#include "common/random.h"

#include <sys/random.h>

#include <cerrno>

#include "common/check.h"

namespace rdmad {

uint64_t SecureRandom() {
  uint64_t value = 0;
  while (getrandom(&value, sizeof(value), 0) != sizeof(value)) RDMAD_CHECK(errno == EINTR);
  return value;
}

}  // namespace rdmad
