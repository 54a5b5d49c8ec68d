#include "daemon/serve/entrances.h"

#include <utility>

namespace rdmad::serve {
namespace {

using engine::Registrar;

// How long open places wait for the rest before `on_opened` is called. In a steady step all places
// open within this, and the reader gets all its offers in one answer.
constexpr absl::Duration kLongestHoldBack = absl::Milliseconds(100);

}  // namespace

Entrances::Entrances(std::shared_ptr<Mailbox> owner, const Ports& ports,
                     std::shared_ptr<gpu::Gpus> gpus, std::shared_ptr<engine::SlotPool> slots,
                     std::function<void(News)> on_opened)
    : Activity(std::move(owner)),
      ports_(ports),
      gpus_(std::move(gpus)),
      on_opened_(std::move(on_opened)),
      windows_(ports),
      registrar_(mailbox(), ports, std::move(slots)) {}

const Entrances::Entrance* Entrances::Find(const Place& place) const {
  const auto found = open_.find(place);
  return found == open_.end() ? nullptr : &found->second;
}

bool Entrances::HasAnyOf(uint32_t origin) const {
  const auto first = open_.lower_bound({origin});
  return first != open_.end() && first->first.origin == origin;
}

void Entrances::Open(const Place& place, const memory::Buffer& buffer) {
  if (open_.contains(place) || !opening_.insert(place).second) return;
  const memory::Extents extents = buffer.Hold();
  if (place.kind == Place::Kind::kHome) return OpenHome(place, extents);
  Offload(
      Work::kGpu,
      [gpus = gpus_, ports = ports_, kind = place.kind, extent = extents.on_gpu] {
        return OpenOnGpu(*gpus, ports, kind, extent);
      },
      IfOk<Opened>(std::bind_front(&Entrances::OnOpened, this, place)));
}

Entrances::Opened Entrances::OpenOnGpu(gpu::Gpus& gpus, const Ports& ports, Place::Kind kind,
                                       const SegmentRef& extent) {
  if (extent == nullptr) return {};  // It has been dropped.
  if (kind == Place::Kind::kPackSpace) {
    RailReach reach = FindPackSpace(gpus, ports, *extent->gpu());
    return {{reach.rails, nullptr, std::move(reach.segment)}, {std::move(reach.host_staging)}};
  }
  RailReach reach = FindReach(gpus, ports, extent);
  Opened opened = {{reach.rails}};
  if (reach.rails != 0) {
    opened.entrance.region =
        Expose(ports, reach.rails, Slice::Of(extent), /*is_slot=*/false, opened.news.obstacle);
  } else if (reach.host_staging && reach.host_staging->problem == Problem::kGpuFar) {
    opened.entrance = {.extent = extent, .is_far = true};
  } else {
    opened.news.host_staging = std::move(reach.host_staging);
  }
  return opened;
}

void Entrances::OpenHome(const Place& place, const memory::Extents& extents) {
  const Slice window = windows_.SliceOf(extents.home, place.window);
  const engine::RailSet rails = FindHomeRails(*gpus_, ports_, extents);
  if (const std::optional<Registrar::Registered> found = registrar_.Find(window, rails)) {
    Opened opened = ExposeWindow(window, *found);
    if (opened.news.obstacle) return OnOpened(place, std::move(opened));
    opening_.erase(place);
    open_[place] = std::move(opened.entrance);
    return;
  }
  registrar_.Register(window, rails,
                      IfOk<Registrar::Registered>([this, place, window](const auto& registered) {
                        OnOpened(place, ExposeWindow(window, registered));
                      }));
}

Entrances::Opened Entrances::ExposeWindow(const Slice& window,
                                          const Registrar::Registered& registered) const {
  Opened opened = {{registered.rails}, {.obstacle = registered.obstacle}};
  if (registered.rails == 0) return opened;
  opened.entrance.region =
      Expose(ports_, registered.rails, window, /*is_slot=*/false, opened.news.obstacle);
  return opened;
}

void Entrances::OnOpened(const Place& place, Opened opened) {
  opening_.erase(place);
  NoteReason(news_.host_staging, opened.news.host_staging);
  if (opened.news.obstacle) {
    news_.obstacle = std::move(opened.news.obstacle);
  } else {
    open_[place] = std::move(opened.entrance);
  }
  if (!telling_) telling_ = After(kLongestHoldBack, [this] { Tell(); });
  if (opening_.empty()) Then<void>([this](const absl::Status&) { Tell(); })(absl::OkStatus());
}

void Entrances::Tell() {
  if (std::exchange(telling_, std::nullopt)) on_opened_(std::exchange(news_, {}));
}

void Entrances::OnError(const absl::Status& error) { on_opened_({.error = error}); }

}  // namespace rdmad::serve
