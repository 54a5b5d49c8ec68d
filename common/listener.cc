#include "common/listener.h"

#include <sys/eventfd.h>
#include <sys/socket.h>

#include <cerrno>
#include <utility>

#include "common/clock.h"
#include "common/descriptors.h"
#include "common/socket_owner.h"

namespace rdmad {
namespace {

// More than one, because health probes overlap, and because another thread may take a descriptor
// between our closing it and calling accept4.
constexpr size_t kReservedDescriptors = 4;

constexpr absl::Duration kStrangerLogInterval = absl::Minutes(1);
constexpr size_t kMaxStrangerReasons = 16;  // In each interval.

}  // namespace

Listener::Listener(UniqueFd socket, WhenShort when_short, OnStranger on_stranger)
    : socket_(std::move(socket)), when_short_(when_short), on_stranger_(std::move(on_stranger)) {
  Restock();
}

// A connection that cannot be accepted keeps the socket readable. In that case the caller is told
// to wait for a tick, since waiting for readability would spin.
Listener::Accepted Listener::Accept() {
  const bool is_short =
      when_short_ != WhenShort::kAnswer && !CheckDescriptorsFor(DescriptorUse::kConnection).ok();
  if (is_short && when_short_ == WhenShort::kWait) return {{}, Poller::Next::kTick};

  const auto take = [this] {
    return accept4(fd(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
  };
  UniqueFd socket(take());
  if (!socket.valid() && (errno == EMFILE || errno == ENFILE) && !reserve_.empty()) {
    reserve_.pop_back();
    socket.Reset(take());
  }
  if (!socket.valid()) {
    const bool is_routine = errno == EAGAIN || errno == ECONNABORTED;
    return {{}, is_routine ? Poller::Next::kReadable : Poller::Next::kTick};
  }
  if (is_short || !Admits(socket.get())) socket.Reset();
  return {std::move(socket), Poller::Next::kReadable};
}

void Listener::Restock() {
  while (when_short_ != WhenShort::kWait && reserve_.size() < kReservedDescriptors) {
    UniqueFd placeholder(eventfd(0, EFD_CLOEXEC));
    if (!placeholder.valid()) return;
    reserve_.push_back(std::move(placeholder));
  }
}

bool Listener::Admits(int socket) {
  if (!on_stranger_) return true;
  const absl::Status verdict = CheckCallerIsOwnUser(socket);
  if (verdict.ok()) return true;
  if (absl::IsCancelled(verdict)) return false;
  if (const absl::Time now = MonotonicNow(); now >= forget_reasons_at_) {
    reasons_told_.clear();
    forget_reasons_at_ = now + kStrangerLogInterval;
  }
  if (reasons_told_.size() < kMaxStrangerReasons && reasons_told_.emplace(verdict.message()).second)
    on_stranger_(verdict);
  return false;
}

Acceptor::Acceptor(std::shared_ptr<Listener> listener, std::function<void(UniqueFd)> serve)
    : listener_(std::move(listener)), serve_(std::move(serve)) {}

Poller::Next Acceptor::Step() {
  auto [socket, next] = listener_->Accept();
  if (socket.valid()) serve_(std::move(socket));
  listener_->Restock();
  return next;
}

}  // namespace rdmad
