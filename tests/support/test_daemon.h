#pragma once

#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "rdmad/client.h"
#include "tests/support/matchers.h"

namespace rdmad::test {

// A real daemon, from beside this program, that stands alone.
class TestDaemon {
 public:
  TestDaemon() {
    std::string program = std::filesystem::read_symlink("/proc/self/exe").replace_filename("rdmad");
    std::string flag = "--socket=" + socket_;
    std::string no_drain = "--drain-seconds=0";
    const std::array<char*, 4> arguments = {program.data(), flag.data(), no_drain.data(), nullptr};
    EXPECT_EQ(posix_spawn(&process_, program.c_str(), nullptr, nullptr, arguments.data(), environ),
              0);
    for (int i = 0; i < 3000 && !Client::Connect({socket_}).ok(); ++i)
      absl::SleepFor(absl::Milliseconds(10));
  }
  TestDaemon(const TestDaemon&) = delete;
  TestDaemon& operator=(const TestDaemon&) = delete;

  ~TestDaemon() {
    if (process_ == 0) return;
    kill(process_, SIGTERM);
    int status = -1;
    waitpid(process_, &status, 0);
    EXPECT_EQ(status, 0);
  }

  Client Connect(const std::string& name_space = "test") const {
    return Must(Client::Connect({socket_, name_space}));
  }

 private:
  const std::string socket_ = absl::StrCat("/tmp/rdmad-client-test-", getpid(), ".sock");
  pid_t process_ = 0;
};

}  // namespace rdmad::test
