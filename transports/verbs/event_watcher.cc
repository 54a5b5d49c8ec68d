#include "transports/verbs/event_watcher.h"

#include <cerrno>
#include <optional>
#include <utility>

#include "common/status.h"

namespace rdmad::verbs {
namespace {

class EventWatcher final : public Poller::Source {
 public:
  EventWatcher(std::shared_ptr<const Device> device, Transport::PortFailed on_failure)
      : device_(std::move(device)), on_failure_(std::move(on_failure)) {}

  int fd() const override { return device_->context->async_fd; }

  Poller::Next Step() override {
    const Library& library = *device_->library;
    ibv_async_event event = {};
    while (library.get_async_event(device_->context.get(), &event) == 0) {
      const std::optional<Problem> problem = Judge(event);
      library.ack_async_event(&event);  // Until this, destroying the event's queue would block.
      if (!problem) continue;
      on_failure_(
          Diagnose(*problem, Unavailable("event '%s'", library.event_type_str(event.event_type))));
    }
    // A device that is gone leaves its descriptor readable for ever.
    return errno == EAGAIN ? Poller::Next::kReadable : Poller::Next::kFinished;
  }

 private:
  // An error of one queue pair is its channel's alone, and shows in its completions.
  std::optional<Problem> Judge(const ibv_async_event& event) const {
    if (event.event_type == IBV_EVENT_DEVICE_FATAL) return Problem::kDeviceEvent;
    if (event.element.port_num != device_->port_number) return std::nullopt;
    if (event.event_type == IBV_EVENT_PORT_ERR) return Problem::kPortDown;
    if (event.event_type == IBV_EVENT_LID_CHANGE ||
        (event.event_type == IBV_EVENT_GID_CHANGE && ChoiceOfGidChanged())) {
      return Problem::kDeviceEvent;
    }
    return std::nullopt;
  }

  // Every container that starts on the host changes the table; only our choice matters.
  bool ChoiceOfGidChanged() const {
    const absl::StatusOr<GidEntry> now = device_->ChooseGid();
    return !now.ok() || now->index != device_->gid.index || now->gid != device_->gid.gid;
  }

  const std::shared_ptr<const Device> device_;
  const Transport::PortFailed on_failure_;
};

}  // namespace

std::shared_ptr<Poller::Source> NewEventWatcher(std::shared_ptr<const Device> device,
                                                Transport::PortFailed on_failure) {
  return std::make_shared<EventWatcher>(std::move(device), std::move(on_failure));
}

}  // namespace rdmad::verbs
