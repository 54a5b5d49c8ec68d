#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/poller.h"
#include "common/unique_fd.h"

namespace rdmad {

// A listening socket that outlasts any shortage of descriptors, and never spins in one. Every
// connection to the daemon comes through one of these. One thread at a time may use it.
class Listener {
 public:
  // What becomes of a new connection while descriptors are nearly gone.
  enum class WhenShort : uint8_t {
    kWait,    // It stays in the kernel's queue.
    kHangUp,  // It is closed, so that callers who give up do not fill that queue.
    kAnswer,  // It is accepted, on a descriptor that was set aside for it. It must be brief.
  };

  // Is told why a caller was turned away. Each reason comes at most once a minute.
  using OnStranger = std::function<void(const absl::Status&)>;

  struct Accepted {
    UniqueFd socket;    // Non-blocking. Not valid if there is nothing to serve.
    Poller::Next next;  // When to ask again.
  };

  // `socket` is non-blocking. With `on_stranger`, it admits only this process's user, by TCP.
  Listener(UniqueFd socket, WhenShort when_short, OnStranger on_stranger = nullptr);

  int fd() const { return socket_.get(); }

  Accepted Accept();

  // Sets descriptors aside again, as far as any are free.
  void Restock();

 private:
  bool Admits(int socket);

  const UniqueFd socket_;
  const WhenShort when_short_;
  const OnStranger on_stranger_;
  std::vector<UniqueFd> reserve_;
  std::set<std::string> reasons_told_;
  absl::Time forget_reasons_at_ = absl::InfinitePast();
};

// Hands each connection of a listener to a function, on the poller's thread.
class Acceptor : public Poller::Source {
 public:
  Acceptor(std::shared_ptr<Listener> listener, std::function<void(UniqueFd)> serve);

  int fd() const override { return listener_->fd(); }
  Poller::Next Step() override;

 private:
  const std::shared_ptr<Listener> listener_;
  const std::function<void(UniqueFd)> serve_;
};

}  // namespace rdmad
