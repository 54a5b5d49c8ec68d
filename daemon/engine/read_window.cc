#include "daemon/engine/read_window.h"

namespace rdmad::engine {
namespace {

// Up to 256 MiB, which is over half a millisecond of eight 400 Gb/s rails.
constexpr size_t kMaxPasses = 128;
constexpr absl::Duration kPassLifetime = absl::Milliseconds(20);

}  // namespace

std::optional<ReadWindow::Pass> ReadWindow::TryEnter() {
  if (lapse_times_.size() >= kMaxPasses) return std::nullopt;
  const Pass pass{++passes_given_};
  lapse_times_.emplace_hint(lapse_times_.end(), pass, Now() + kPassLifetime);
  return pass;
}

void ReadWindow::Wait(bool urgent, Reply<Pass> reply) {
  Enlist(urgent ? urgent_ : others_, std::move(reply));
  Serve();
}

void ReadWindow::Leave(Pass pass) {
  lapse_times_.erase(pass);
  Serve();
}

void ReadWindow::Serve() {
  while (!urgent_.empty() || !others_.empty()) {
    std::deque<Reply<Pass>>& queue = urgent_.empty() ? others_ : urgent_;
    if (!queue.front().abandoned()) {
      if (!lapse_times_.empty() && lapse_times_.begin()->second <= Now()) {
        lapse_times_.erase(lapse_times_.begin());
      }
      const std::optional<Pass> pass = TryEnter();
      if (!pass) break;
      queue.front()(*pass);
    }
    queue.pop_front();
  }
  if (timer_ || (urgent_.empty() && others_.empty())) return;
  timer_ = At(lapse_times_.begin()->second, [this] {
    timer_.reset();
    Serve();
  });
}

}  // namespace rdmad::engine
