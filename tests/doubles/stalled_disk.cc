// Preloaded into a daemon, this holds up every fdatasync for as long as the file that
// STALL_WHILE names exists, as a struggling file server would.

#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>

// NOLINTNEXTLINE(readability-identifier-naming, bugprone-reserved-identifier): as libc names them.
extern "C" int fdatasync(int __fildes) {
  constexpr useconds_t kPauseMicros = 10'000;
  const char* marker = secure_getenv("STALL_WHILE");
  while (marker != nullptr && access(marker, F_OK) == 0) usleep(kPauseMicros);
  return static_cast<int>(syscall(SYS_fdatasync, __fildes));
}
