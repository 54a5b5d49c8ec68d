#include "transports/child_trial.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstring>

#include "absl/time/clock.h"
#include "common/clock.h"
#include "common/status.h"
#include "common/units.h"

namespace rdmad {
namespace {

constexpr size_t kMaxErrorBytes = 64 * kKiB;

}  // namespace

ChildTrial::ChildTrial(absl::FunctionRef<void()> body)
    : errors_(memfd_create("rdmad-trial", MFD_CLOEXEC)) {
  if (errors_.valid()) child_ = fork();
  if (child_ < 0) outcome_.ending = ErrnoError(errno, "starting a child process");
  if (child_ != 0) return;

  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core_file = {};
  setrlimit(RLIMIT_CORE, &no_core_file);
  dup2(errors_.get(), STDERR_FILENO);
  body();
  _exit(0);
}

ChildTrial::~ChildTrial() {
  if (child_ > 0) kill(child_, SIGKILL);
}

ChildTrial::Outcome ChildTrial::Wait(absl::Duration patience) {
  const MutexLock lock(mutex_);
  if (child_ < 0) return outcome_;
  outcome_.ending = Reap(patience);
  std::string& text = outcome_.errors;
  text.resize(kMaxErrorBytes);
  text.resize(std::max<ssize_t>(0, pread(errors_.get(), text.data(), text.size(), 0)));
  return outcome_;
}

absl::Status ChildTrial::Reap(absl::Duration patience) {
  int status = 0;
  while (waitpid(child_, &status, WNOHANG) == 0) {
    if (MonotonicNow() - start_ > patience) {
      return DeadlineExceeded("it has taken more than %s", FormatSeconds(patience));
    }
    absl::SleepFor(absl::Milliseconds(2));
  }
  child_ = -1;
  if (WIFSIGNALED(status)) {
    const int number = WTERMSIG(status);
    if (number == SIGABRT) return Aborted("it died of SIGABRT");
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the text for each thread.
    return Aborted("it died of signal %d (%s)", number, strsignal(number));
  }
  if (WEXITSTATUS(status) != 0) return Aborted("it exited with %d", WEXITSTATUS(status));
  return absl::OkStatus();
}

}  // namespace rdmad
