#include "client/session/keepers.h"

#include <cstdlib>
#include <map>
#include <memory>
#include <utility>

#include "client/process/fork_safety.h"
#include "client/session/connection.h"
#include "common/mutex.h"

namespace rdmad::session {
namespace {

class Keepers {
 public:
  explicit Keepers(uint64_t id) : id_(id) {}

  uint64_t id() const { return id_; }

  absl::StatusOr<uint64_t> At(const std::string& socket) {
    const MutexLock lock(mutex_);
    if (dismissed_) return FailedPrecondition("this process is ending");
    if (!std::exchange(watches_exit_, true) &&
        std::atexit([] { DismissKeepers(/*failed=*/false); }) != 0) {
      return ResourceExhausted("cannot register an exit handler");
    }
    std::erase_if(by_socket_, [](const auto& entry) { return entry.second->lost(); });
    if (!by_socket_.contains(socket)) {
      RDMAD_ASSIGN_OR_RETURN(std::shared_ptr<Connection> keeper, Connection::Open(socket));
      by_socket_[socket] = std::move(keeper);
    }
    return by_socket_[socket]->session();
  }

  void Dismiss(bool failed) {
    const MutexLock lock(mutex_);
    dismissed_ = true;
    for (const auto& [socket, keeper] : std::exchange(by_socket_, {})) {
      v1::LeaveRequest request;
      request.set_session(keeper->session());
      request.set_failed(failed);
      keeper->Call<v1::LeaveResponse>(request).IgnoreError();
    }
  }

 private:
  const uint64_t id_;
  Mutex mutex_;
  bool watches_exit_ ABSL_GUARDED_BY(mutex_) = false;
  bool dismissed_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<std::string, std::shared_ptr<Connection>> by_socket_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<uint64_t> KeeperAt(const std::string& socket) {
  return process::OnePerProcess<Keepers>().At(socket);
}

void DismissKeepers(bool failed) { process::OnePerProcess<Keepers>().Dismiss(failed); }

}  // namespace rdmad::session
