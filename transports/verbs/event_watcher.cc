#include "transports/verbs/event_watcher.h"

#include <cerrno>
#include <optional>
#include <utility>

#include "common/status.h"

namespace rdmad::verbs {
namespace {

class EventWatcher final : public Poller::Source {
 public:
  EventWatcher(std::shared_ptr<const Device> device, OnLoss on_loss)
      : device_(std::move(device)), on_loss_(std::move(on_loss)) {}

  int fd() const override { return device_->context->async_fd; }

  Poller::Next Step() override {
    const Library& library = *device_->library;
    ibv_async_event event = {};
    while (library.get_async_event(device_->context.get(), &event) == 0) {
      library.ack_async_event(&event);  // Until this, destroying the event's queue would block.
      const std::optional<Problem> problem = Judge(event);
      if (!problem) continue;
      on_loss_(
          event.event_type == IBV_EVENT_DEVICE_FATAL ? Loss::kDevice : Loss::kConnections,
          Diagnose(*problem, Unavailable("event '%s'", library.event_type_str(event.event_type))));
      return Poller::Next::kFinished;
    }
    // A device that is gone leaves its descriptor readable for ever.
    return errno == EAGAIN ? Poller::Next::kReadable : Poller::Next::kFinished;
  }

 private:
  std::optional<Problem> Judge(const ibv_async_event& event) const {
    switch (event.event_type) {
      case IBV_EVENT_DEVICE_FATAL:
        return Problem::kDeviceEvent;
      case IBV_EVENT_PORT_ERR:
      case IBV_EVENT_PORT_ACTIVE:
      case IBV_EVENT_LID_CHANGE:
      case IBV_EVENT_GID_CHANGE:
      case IBV_EVENT_PKEY_CHANGE:
        return event.element.port_num == device_->port_number ? Reexamine() : std::nullopt;
      default:  // A queue pair's error affects only its channel, and shows in its completions.
        return std::nullopt;
    }
  }

  // Checks whether the port has really changed. An event may predate this opening of the port, and
  // every container that starts on the host changes the GID table.
  std::optional<Problem> Reexamine() const {
    const absl::StatusOr<ibv_port_attr> port = device_->QueryPort();
    if (!port.ok()) return Finding::Of(Diagnose(Problem::kDeviceEvent, port.status())).problem;
    const absl::StatusOr<GidEntry> gid = device_->ChooseGid();
    const absl::StatusOr<std::vector<Partition>> partitions = device_->ChoosePartitions();
    const bool as_opened = port->lid == device_->port.lid &&
                           port->active_mtu == device_->port.active_mtu && gid.ok() &&
                           gid->index == device_->gid.index && gid->gid == device_->gid.gid &&
                           partitions.ok() && *partitions == device_->partitions;
    return as_opened ? std::nullopt : std::optional(Problem::kDeviceEvent);
  }

  const std::shared_ptr<const Device> device_;
  const OnLoss on_loss_;
};

}  // namespace

std::shared_ptr<Poller::Source> NewEventWatcher(std::shared_ptr<const Device> device,
                                                OnLoss on_loss) {
  return std::make_shared<EventWatcher>(std::move(device), std::move(on_loss));
}

}  // namespace rdmad::verbs
