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

// `given`, or else RDMAD_SOCKET, or else the default.
std::string ChooseSocket(const std::string& given);

// One session with one life of the daemon. Whatever has a loan holds a reference, because the loan
// ends with the session (PINNED). Thread-safe.
class Connection : public process::ProcessBound {
 public:
  struct Install {
    absl::Time began;
    absl::Time ended;
  };

  struct Plan {
    std::shared_ptr<const v1::InstallPlan> install;
    NameList unread;  // Taken out of it.
  };

  // RESOURCE_EXHAUSTED names a limit, on clients or on file descriptors, that is in the way.
  static absl::StatusOr<std::shared_ptr<Connection>> Open(const std::string& socket_path);

  Connection(UniqueFd descriptor_socket, UniqueFd rpc_socket);

  uint64_t session() const { return session_; }
  bool lost() const { return channel_.broken() || mapper_.Disconnected(); }
  SegmentMapper& mapper() { return mapper_; }
  ThreadPool& copy_threads() { return copy_threads_; }

  // `wait` is how long the request asks the daemon to wait.
  template <typename Response>
  absl::StatusOr<Response> Call(const google::protobuf::Message& request,
                                absl::Duration wait = absl::ZeroDuration()) {
    return Exchange<Response>(request, wait, /*interruptible=*/false);
  }

  // For a call whose answer may be lost, made with no lock held.
  template <typename Response>
  absl::StatusOr<Response> CallInterruptibly(const google::protobuf::Message& request,
                                             absl::Duration wait) {
    return Exchange<Response>(request, wait, /*interruptible=*/true);
  }

  // Returns the daemon's ID for a document. It sends the bytes only the first time, or if `again`.
  absl::StatusOr<std::string> Upload(const std::string& bytes, bool again) {
    return Upload(bytes, FingerprintOf(bytes), again);
  }

  // The same, for a caller that keeps the bytes' fingerprint.
  absl::StatusOr<std::string> Upload(const std::string& bytes, Fingerprint key, bool again);

  absl::Status Download(const std::string& id, google::protobuf::Message& document);

  // Ends a stage, a subscription or a pin, and waits for the daemon to confirm that.
  void Release(uint64_t stage, std::optional<Install> install);

  // Tells of the install of a stage that goes on. It does not wait for the daemon.
  void TellOfInstall(uint64_t stage, Install install);

  // Downloads a plan only the first time.
  absl::StatusOr<Plan> GetPlan(const std::string& id);

  // Likewise.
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

// A daemon that refuses another session is asked without one. If it has no descriptor left even
// for that, the error is its refusal.
absl::StatusOr<v1::GetStatusResponse> AskForStatus(const std::string& socket_path);

// Runs `attempt(upload_again)`, and once more if the daemon had forgotten a document.
template <typename Attempt>
auto WithDocuments(Attempt attempt) {
  auto result = attempt(false);
  return absl::IsNotFound(result.status()) ? attempt(true) : result;
}

inline absl::Status ToStatus(const v1::Failure& failure) {
  return {static_cast<absl::StatusCode>(failure.code()), failure.message()};
}

}  // namespace rdmad::session
