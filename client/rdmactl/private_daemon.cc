#include "client/rdmactl/private_daemon.h"

#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/clock.h"

namespace rdmad::ctl {
namespace {

constexpr absl::Duration kStartPatience = absl::Seconds(30);
constexpr absl::Duration kStopPatience = absl::Milliseconds(500);
constexpr absl::Duration kPollInterval = absl::Milliseconds(5);
constexpr size_t kMaxErrorBytes = 4096;

// Returns the rdmad beside this program, or else the first on the PATH.
std::string FindDaemon() {
  std::error_code error;
  const auto beside =
      std::filesystem::read_symlink("/proc/self/exe", error).parent_path() / "rdmad";
  return !error && access(beside.c_str(), X_OK) == 0 ? beside.string() : "rdmad";
}

// Not under TMPDIR, since a socket's path must be short. A pod's /tmp may be read-only.
absl::StatusOr<std::string> MakeFolder() {
  for (const char* parent : {"/tmp", "/dev/shm"}) {
    std::string folder = absl::StrCat(parent, "/rdmad-doctor-XXXXXX");
    if (mkdtemp(folder.data()) != nullptr) return folder;
  }
  return ErrnoError(errno, "cannot make a folder in /tmp or /dev/shm");
}

}  // namespace

absl::StatusOr<std::unique_ptr<PrivateDaemon>> PrivateDaemon::Start(const std::string& config) {
  RDMAD_ASSIGN_OR_RETURN(const std::string folder, MakeFolder());
  const absl::Cleanup remove_folder = [&folder] {
    std::error_code ignored;
    // An open connection does not need the socket's path.
    std::filesystem::remove_all(folder, ignored);
  };
  auto daemon = std::make_unique<PrivateDaemon>();
  RDMAD_RETURN_IF_ERROR(daemon->Spawn(folder + "/socket", config));
  RDMAD_RETURN_IF_ERROR(daemon->Connect(folder + "/socket"));
  return daemon;
}

PrivateDaemon::~PrivateDaemon() {
  connection_.reset();
  if (HasEnded()) return;
  kill(process_, SIGTERM);
  const absl::Time deadline = MonotonicNow() + kStopPatience;
  while (!HasEnded() && MonotonicNow() < deadline) absl::SleepFor(kPollInterval);
  if (!HasEnded()) kill(process_, SIGKILL);
}

absl::Status PrivateDaemon::Spawn(const std::string& socket, const std::string& config) {
  std::vector<std::string> words = {FindDaemon(), "--for-doctor", "--log-level=error",
                                    "--socket=" + socket, absl::StrCat("--exit-with=", getpid())};
  if (!config.empty()) words.push_back("--config=" + config);
  std::vector<char*> arguments;
  arguments.reserve(words.size() + 1);
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  errors_.Reset(memfd_create("rdmad-errors", MFD_CLOEXEC));
  if (!errors_.valid()) return ErrnoError(errno, "memfd_create");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, errors_.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, errors_.get(), STDERR_FILENO);
  const int rc =
      posix_spawnp(&process_, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (rc == 0) return absl::OkStatus();
  process_ = -1;
  return WithAdvice(ErrnoError(rc, "no daemon runs, and rdmad cannot be started"),
                    "Put it beside rdmactl, or on the PATH");
}

absl::Status PrivateDaemon::Connect(const std::string& socket) {
  const absl::Time deadline = MonotonicNow() + kStartPatience;
  while (!HasEnded()) {
    const auto opened = session::Connection::Open(socket);
    if (opened.ok()) connection_ = *opened;
    if (opened.ok() || MonotonicNow() > deadline) return opened.status();
    absl::SleepFor(kPollInterval);
  }
  std::string said(kMaxErrorBytes, '\0');
  said.resize(std::max<ssize_t>(0, pread(errors_.get(), said.data(), said.size(), 0)));
  return FailedPrecondition("no daemon runs, and one does not start: %s",
                            absl::StripAsciiWhitespace(said));
}

bool PrivateDaemon::HasEnded() {
  if (process_ > 0 && waitpid(process_, nullptr, WNOHANG) != 0) process_ = -1;
  return process_ < 0;
}

}  // namespace rdmad::ctl
