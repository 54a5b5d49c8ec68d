#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/process/fork_safety.h"
#include "client/session/patience.h"
#include "client/session/release_queue.h"
#include "client/session/rpc_channel.h"
#include "client/session/segment_mapper.h"
#include "common/mutex.h"
#include "common/status.h"
#include "common/thread_pool.h"
#include "kernels/checksum.h"
#include "rdmad/client.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::session {

// Returns `given`, or else RDMAD_SOCKET, or else the default path.
std::string ChooseSocket(const std::string& given);

// One session with one daemon process. Every object that holds a loan keeps a reference to the
// Connection, because loans end with the session (PINNED). Thread-safe.
class Connection : public process::ProcessBound {
 public:
  struct Install {
    absl::Time began;
    absl::Time ended;
  };

  struct Plan {
    std::shared_ptr<const v1::InstallPlan> install;
    NameList unread;  // Moved out of `install`, so that reports can share the list.
  };

  // Returns RESOURCE_EXHAUSTED if a limit on clients or on file descriptors has been reached.
  static absl::StatusOr<std::shared_ptr<Connection>> Open(const std::string& socket_path);

  Connection(UniqueFd descriptor_socket, UniqueFd rpc_socket);

  uint64_t session() const { return session_; }
  bool lost() const { return channel_.broken() || mapper_.Disconnected(); }
  SegmentMapper& mapper() { return mapper_; }
  ThreadPool& copy_threads() { return copy_threads_; }

  // Makes a blocking call. `wait` is how long the request asks the daemon to wait.
  template <typename Response>
  absl::StatusOr<Response> Call(const google::protobuf::Message& request,
                                absl::Duration wait = absl::ZeroDuration()) {
    return Exchange<Response>(request, wait, /*interruptible=*/false);
  }

  // Like Call, but Ctrl-C can cancel it (see interruption.h). Use it only if losing the answer is
  // harmless, and hold no lock.
  template <typename Response>
  absl::StatusOr<Response> CallInterruptibly(const google::protobuf::Message& request,
                                             absl::Duration wait) {
    return Exchange<Response>(request, wait, /*interruptible=*/true);
  }

  // Returns the daemon's ID for a document. Sends the bytes only the first time, or if `again`.
  absl::StatusOr<std::string> Upload(const std::string& bytes, bool again) {
    return Upload(bytes, FingerprintOf(bytes), again);
  }

  // Like Upload above, for a caller that has already fingerprinted the bytes.
  absl::StatusOr<std::string> Upload(const std::string& bytes, Fingerprint key, bool again);

  absl::Status Download(const std::string& id, google::protobuf::Message& document);

  // Ends a stage, a subscription or a pin, and waits for the daemon to confirm.
  void Release(uint64_t stage, std::optional<Install> install);

  // Reports an install without ending the stage. Does not wait for the daemon.
  void TellOfInstall(uint64_t stage, Install install);

  // Returns the install plan with this ID. Downloads it only the first time.
  absl::StatusOr<Plan> GetPlan(const std::string& id);

  // Returns the arrangement with this ID. Downloads it only the first time.
  absl::StatusOr<std::shared_ptr<const v1::Arrangement>> GetArrangement(const std::string& id);

 private:
  template <typename Response>
  absl::StatusOr<Response> Exchange(const google::protobuf::Message& request, absl::Duration wait,
                                    bool interruptible) {
    Response response;
    const absl::Duration timeout = std::max(wait, absl::ZeroDuration()) + kAnswerGrace;
    RDMAD_RETURN_IF_ERROR(channel_.Call(request, response, timeout, interruptible));
    return response;
  }

  SegmentMapper mapper_;
  RpcChannel channel_;
  ReleaseQueue releases_;
  uint64_t session_ = 0;
  ThreadPool copy_threads_;

  Mutex upload_mutex_;
  std::map<Fingerprint, std::string> uploaded_ ABSL_GUARDED_BY(upload_mutex_);
  Mutex plan_mutex_;
  std::map<std::string, Plan> plans_ ABSL_GUARDED_BY(plan_mutex_);
  std::map<std::string, std::shared_ptr<const v1::Arrangement>> arrangements_
      ABSL_GUARDED_BY(plan_mutex_);
};

// Gets the daemon's status. If the daemon refuses another session, asks without a session. If that
// fails too, as when the daemon has no descriptor left, returns the refusal.
absl::StatusOr<v1::GetStatusResponse> AskForStatus(const std::string& socket_path);

// Runs `attempt(false)`. If the daemon has forgotten a document, runs `attempt(true)`, which must
// upload its documents again.
template <typename Attempt>
auto WithDocuments(Attempt attempt) {
  auto result = attempt(false);
  return absl::IsNotFound(result.status()) ? attempt(true) : result;
}

inline absl::Status ToStatus(const v1::Failure& failure) {
  return {static_cast<absl::StatusCode>(failure.code()), failure.message()};
}

}  // namespace rdmad::session
