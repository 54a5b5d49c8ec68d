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

// A listening socket that survives running out of descriptors, without busy-looping. Every
// connection to the daemon is accepted through a Listener. One thread at a time may use it.
class Listener {
 public:
  // What happens to a new connection while the process is almost out of descriptors.
  enum class WhenShort : uint8_t {
    kWait,    // Leave it in the kernel's accept queue.
    kHangUp,  // Close it, so that callers who have given up do not fill the accept queue.
    kAnswer,  // Accept it, on a reserved descriptor. Only for short-lived connections.
  };

  // Called with the reason why a caller was refused, at most once a minute for each reason.
  using OnStranger = std::function<void(const absl::Status&)>;

  struct Accepted {
    UniqueFd socket;    // Non-blocking. Not valid if there is nothing to serve.
    Poller::Next next;  // When to call Accept again.
  };

  // `socket` must be non-blocking. If `on_stranger` is set, `socket` must be TCP, and only callers
  // that run as this process's user are admitted.
  Listener(UniqueFd socket, WhenShort when_short, OnStranger on_stranger = nullptr);

  int fd() const { return socket_.get(); }

  Accepted Accept();

  // Refills the reserve of descriptors, as far as any are free.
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
