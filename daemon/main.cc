#include <openssl/crypto.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "common/text.h"
#include "daemon/daemon.h"
#include "daemon/edge/grpc_log.h"
#include "daemon/lifetime.h"

namespace rdmad {
namespace {

constexpr int kExitFailure = 1;
constexpr int kExitUsage = 2;

int Complain(const absl::Status& error, int exit_code) {
  absl::FPrintF(stderr, "rdmad: %s\n", Printable(error.message()));
  return exit_code;
}

// Every segment and every client takes descriptors, and the usual soft limit is only 1024.
void RaiseLimits() {
  for (const auto resource : {RLIMIT_NOFILE, RLIMIT_MEMLOCK}) {
    rlimit limit = {};
    if (getrlimit(resource, &limit) != 0) continue;
    limit.rlim_cur = limit.rlim_max;
    setrlimit(resource, &limit);
  }
}

int Run(const config::Options& options) {
  // gRPC's threads outlive this function, and one may still be using OpenSSL at exit. This option
  // works only in the first call to OpenSSL.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  Lifetime lifetime(options);
  std::ignore = std::signal(SIGPIPE, SIG_IGN);
  std::ignore = std::signal(SIGXFSZ, SIG_IGN);  // A file that grows too large is then an error.
  // If ignored, a probing child's exit status would be lost.
  std::ignore = std::signal(SIGCHLD, SIG_DFL);
  RaiseLimits();
  SetLogLevel(options.log_level);
  SetLogFormat(options.log_format);
  edge::RedirectGrpcLog();
  // gRPC's own resolver ignores nsswitch.conf, and waits for DNS even for a name in /etc/hosts.
  setenv("GRPC_DNS_RESOLVER", "native", /*replace=*/0);  // NOLINT(concurrency-mt-unsafe)

  std::atomic<bool> failed = false;
  const auto daemon = Daemon::Start(options, [&failed](const absl::Status& cause) {
    LogError("cannot go on: %s", cause.message());
    failed = true;
    kill(getpid(), SIGTERM);
  });
  if (!daemon.ok() && options.log_format == LogFormat::kJson &&
      options.log_level != LogLevel::kOff) {
    LogError("%s", daemon.status().message());
    return kExitFailure;
  }
  if (!daemon.ok()) return Complain(daemon.status(), kExitFailure);

  lifetime.Serve(**daemon);
  if (!failed) lifetime.Drain(**daemon);
  LogInfo("stopping");
  alarm(kShutdownSeconds);
  return failed ? kExitFailure : 0;
}

}  // namespace
}  // namespace rdmad

int main(int argc, char** argv) {
  const auto parsed = rdmad::config::ParseOptions(argc, argv);
  if (!parsed.ok()) return rdmad::Complain(parsed.status(), rdmad::kExitUsage);
  if (const auto* printout = std::get_if<rdmad::config::Printout>(&*parsed)) {
    absl::PrintF("%s", printout->text);
    return 0;
  }
  return rdmad::Run(*std::get_if<rdmad::config::Options>(&*parsed));
}
