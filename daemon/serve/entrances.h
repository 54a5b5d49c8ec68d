#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "daemon/actor/actor.h"
#include "daemon/engine/registrar.h"
#include "daemon/memory/buffer.h"
#include "daemon/serve/exposure.h"

namespace rdmad::serve {

// The memory that one stream has registered and exposed to its ports. A *place* is a window of an
// origin's home, its GPU extent, or a GPU's pack space. Each place is opened on first use,
// concurrently with the others, and stays open until this object is destroyed.
class Entrances final : public Activity {
 public:
  struct Place {
    enum class Kind : uint8_t { kHome, kExtent, kPackSpace };

    uint32_t origin = 0;
    Kind kind = Kind::kHome;
    size_t window = 0;  // Of a home.

    auto operator<=>(const Place&) const = default;
  };

  // An open place. `rails` is empty if no port can read there.
  struct Entrance {
    engine::RailSet rails = 0;
    RegionRef region;       // Of a home or an extent.
    SegmentRef pack_space;  // Its slots are exposed as they are filled.
    SegmentRef extent;      // Held so that it is not dropped.
    bool is_far = false;    // The extent is unreadable only because every port is far from its GPU.
  };

  struct News {
    std::optional<Finding> host_staging;
    std::optional<Obstacle> obstacle;
    absl::Status error;
  };

  // `on_opened` is called, never inline, for the places that Open could not open at once.
  Entrances(std::shared_ptr<Mailbox> owner, const Ports& ports, std::shared_ptr<gpu::Gpus> gpus,
            std::shared_ptr<engine::SlotPool> slots, std::function<void(News)> on_opened);

  Place HomeOf(uint32_t origin, uint64_t offset_bytes) const {
    return {origin, Place::Kind::kHome, windows_.IndexOf(offset_bytes)};
  }

  // Null until it is open.
  const Entrance* Find(const Place& place) const;
  bool HasAnyOf(uint32_t origin) const;

  // Does nothing if the place has been asked for before. The place may already be open on return.
  void Open(const Place& place, const memory::Buffer& buffer);

 private:
  struct Opened {
    Entrance entrance;
    News news;
  };

  static Opened OpenOnGpu(gpu::Gpus& gpus, const Ports& ports, Place::Kind kind,
                          const SegmentRef& extent);
  void OpenHome(const Place& place, const memory::Extents& extents);
  Opened ExposeWindow(const Slice& window, const engine::Registrar::Registered& registered) const;
  void OnOpened(const Place& place, Opened opened);
  void Tell();
  void OnError(const absl::Status& error) override;

  const Ports ports_;
  const std::shared_ptr<gpu::Gpus> gpus_;
  const std::function<void(News)> on_opened_;
  const engine::Windows windows_;
  engine::Registrar registrar_;

  std::map<Place, Entrance> open_;
  std::set<Place> opening_;
  News news_;
  std::optional<Timer> telling_;
};

}  // namespace rdmad::serve
