// A client process that tests drive through standard input, and can kill or stop at will. Each
// command gets one line back: "ok", perhaps with a value, or "error: " and the message.
//
//   weights ROWS RANK WORLD CUT   Takes that share of SmallModel.
//   fill STEP                     Gives it that step's values.
//   holds STEP                    "ok yes" or "ok no".
//   push VERSION TIMEOUT          Pushes model "policy". `commit` then waits for the outcome.
//   stage VERSION TIMEOUT         Version 0 means the newest. Then `wait`, `install`, `release`.
//   trap                          Stops the process when the middle of its weights is next touched.
//   fork                          Leaves a child that lives until standard input closes.
//   close

#include <poll.h>
#include <sys/mman.h>
#include <unistd.h>

#include <csignal>
#include <iostream>
#include <optional>
#include <sstream>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/units.h"
#include "tests/support/rank_weights.h"

namespace rdmad::test {
namespace {

void* PageOf(void* address) {
  return static_cast<char*>(address) - (reinterpret_cast<uintptr_t>(address) % kPageBytes);
}

void StopThenAllow(int /*signal*/, siginfo_t* fault, void* /*context*/) {
  std::ignore = raise(SIGSTOP);
  mprotect(PageOf(fault->si_addr), kPageBytes, PROT_READ | PROT_WRITE);
}

class Puppet {
 public:
  explicit Puppet(Client client) : client_(std::move(client)) {}

  absl::StatusOr<std::string> Obey(const std::string& line) {
    std::istringstream words(line);
    std::string command;
    words >> command;
    const auto next = [&words] {
      int number = 0;
      words >> number;
      return number;
    };
    if (command != "weights" && !weights_) return FailedPrecondition("there are no weights");
    if ((command == "wait" || command == "install") && !staged_) {
      return FailedPrecondition("nothing is staged");
    }
    if (command == "weights") {
      const int rows = next();
      const int rank = next();
      world_size_ = next();
      rank_ = rank;
      weights_.emplace(SmallModel(rows, next()), rank_, world_size_);
    } else if (command == "fill") {
      weights_->Fill(next());
    } else if (command == "holds") {
      return weights_->Holds(next()) ? "yes" : "no";
    } else if (command == "push") {
      const PushOptions options = {.version = next(),
                                   .rank = rank_,
                                   .world_size = world_size_,
                                   .timeout = absl::Seconds(next())};
      RDMAD_ASSIGN_OR_RETURN(push_, client_.Push("policy", weights_->shards(), options));
    } else if (command == "commit") {
      if (!push_) return FailedPrecondition("there has been no push");
      RDMAD_RETURN_IF_ERROR(push_->WaitCommitted());
    } else if (command == "stage") {
      PullOptions options = {.version = next(), .timeout = absl::Seconds(next())};
      if (options.version == 0U) options.version.reset();
      RDMAD_ASSIGN_OR_RETURN(staged_, client_.Stage("policy", weights_->shards(), options));
    } else if (command == "wait") {
      RDMAD_RETURN_IF_ERROR(staged_->Wait());
    } else if (command == "install") {
      RDMAD_ASSIGN_OR_RETURN(const PullReport report, staged_->Install());
      return absl::StrCat(report.version, report.run.empty() ? "" : " ", report.run);
    } else if (command == "release") {
      staged_.reset();
    } else if (command == "trap") {
      Trap();
    } else if (command == "fork") {
      Fork();
    } else if (command == "close") {
      RDMAD_RETURN_IF_ERROR(client_.Close());
    } else {
      return InvalidArgument("no command %s", command);
    }
    return "";
  }

 private:
  void Trap() {
    struct sigaction action = {};
    action.sa_sigaction = StopThenAllow;
    action.sa_flags = SA_SIGINFO | SA_RESETHAND;
    sigaction(SIGSEGV, &action, nullptr);
    const Shard& shard = weights_->shards().front();
    mprotect(PageOf(static_cast<uint16_t*>(shard.data) + (shard.shape[0] * shard.shape[1] / 2)),
             kPageBytes, PROT_NONE);
  }

  static void Fork() {
    if (fork() != 0) return;
    close(STDOUT_FILENO);
    close(STDERR_FILENO);
    pollfd hangup = {.fd = STDIN_FILENO};
    poll(&hangup, 1, -1);
    _exit(0);
  }

  Client client_;
  int rank_ = 0;
  int world_size_ = 1;
  std::optional<RankWeights> weights_;
  std::optional<PushHandle> push_;
  std::optional<Staged> staged_;
};

}  // namespace
}  // namespace rdmad::test

int main() {
  absl::StatusOr<rdmad::Client> client = rdmad::Client::Connect();
  if (!client.ok()) {
    std::cout << "error: " << client.status().message() << '\n';
    return 1;
  }
  rdmad::test::Puppet puppet(*std::move(client));
  for (std::string line; std::getline(std::cin, line);) {
    const absl::StatusOr<std::string> result = puppet.Obey(line);
    std::cout << (result.ok() ? "ok " + *result
                              : absl::StrCat("error: ", result.status().message()))
              << '\n'
              << std::flush;
  }
  return 0;
}
