#include "transports/verbs/completion_watcher.h"

#include <cerrno>
#include <utility>

#include "transports/verbs/queue_pair.h"

namespace rdmad::verbs {
namespace {

class CompletionWatcher final : public Poller::Source {
 public:
  explicit CompletionWatcher(std::shared_ptr<const Device> device) : device_(std::move(device)) {}

  int fd() const override { return device_->completions->fd; }

  // Takes one event, so that a busy queue cannot keep the thread from its other sources.
  Poller::Next Step() override {
    const Library& verbs = *device_->library;
    ibv_cq* cq = nullptr;
    void* context = nullptr;
    if (verbs.get_cq_event(device_->completions.get(), &cq, &context) != 0) {
      // A device that is gone leaves its descriptor readable for ever.
      return errno == EAGAIN || errno == EINTR ? Poller::Next::kReadable : Poller::Next::kFinished;
    }
    const std::shared_ptr<Poller::Source> reader = static_cast<QueuePair::Reader*>(context)->lock();
    verbs.ack_cq_events(cq, 1);             // Until this, destroying the queue would block.
    if (reader != nullptr) reader->Step();  // If it finishes, the poller notices at its next tick.
    return Poller::Next::kReadable;
  }

 private:
  const std::shared_ptr<const Device> device_;
};

}  // namespace

std::shared_ptr<Poller::Source> NewCompletionWatcher(std::shared_ptr<const Device> device) {
  return std::make_shared<CompletionWatcher>(std::move(device));
}

}  // namespace rdmad::verbs
