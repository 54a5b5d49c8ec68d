#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/engine/slot_pool.h"
#include "daemon/serve/preparation.h"

namespace rdmad::serve {

// A node's slots. Those of a GPU lie in its pack space.
struct SlotPools {
  std::shared_ptr<engine::SlotPool> on_host = std::make_shared<engine::SlotPool>();
  std::map<std::string, std::shared_ptr<engine::SlotPool>> by_gpu;
};

// Turns one stream's orders into pieces that are ready to be read.
//
// In a steady step each piece lies in its origin with a checksum beside it, so all are ready as
// soon as the origins are exposed. Other pieces pass through up to three waits: for the reader to
// describe them, for them to reach this relay, and for a worker to prepare them.
class Supply final : public Activity {
 public:
  // What has happened since it was last taken.
  struct News {
    std::vector<Ready> ready;
    std::vector<uint32_t> declined;
    std::optional<Finding> host_staging;

    // After any of these, no more will be ready.
    absl::Status damage;
    std::optional<Obstacle> obstacle;
    absl::Status error;  // The reader's, or this node's.
  };

  struct Spec {
    std::string reader;  // Its node.
    uint64_t ticket = 0;
    Ports ports;
    std::shared_ptr<gpu::Gpus> gpus;
    SlotPools* slots = nullptr;     // They outlive this.
    std::function<void()> on_news;  // After work in the background.
  };

  Supply(std::shared_ptr<Mailbox> owner, Spec spec, Orders orders);

  News TakeNews() { return std::exchange(news_, {}); }

  // The pieces that the reader should describe next. There are none while enough are in hand.
  std::vector<uint32_t> ListUndescribed() const;
  void Describe(const wire::Read& request);

  // Looks for pieces that have reached this relay. While some have not, it returns what for.
  wire::Offers::Wait Poll();

  const Origin& OriginOf(uint32_t piece) const { return origins_[origin_of_[piece]]; }

  // Whether this node wants back a copy that the reader has been offered.
  bool IsWithdrawn() const;

 private:
  // What of an origin the ports may be given to read.
  enum class Place : uint8_t { kHome, kExtent, kPackSpace };

  // How the ports get at an origin. Each place is opened when an order first needs it.
  struct Access {
    std::optional<uint64_t> gpu_bytes;
    std::optional<RegionRef> home;
    std::optional<RegionRef> extent;       // Null if no port can read it.
    std::optional<SegmentRef> pack_space;  // Likewise.
    engine::RailSet pack_rails = engine::kAllRails;
  };
  struct Opened {
    std::map<uint32_t, Access> by_origin;
    std::optional<Finding> host_staging;
    std::optional<Obstacle> obstacle;
  };
  using Unopened = std::map<std::pair<uint32_t, Place>, memory::Extents>;

  // What comes next for an order: to open a place, to be read in a region, or to be prepared.
  using Way = std::variant<Place, RegionRef, Preparation::Kind>;

  void Advance();
  bool Route(Order& order);
  Way FindWay(const Order& order);
  void OpenOrigins();
  void OnOpened(Opened opened);
  void StartJob();
  void RunJob(Preparation job);
  void OnPrepared(Prepared prepared);
  void OnError(const absl::Status& error) override;
  void Halt();
  size_t CountUnprepared() const;

  static Opened Open(gpu::Gpus& gpus, const Ports& ports, const Unopened& places);

  const Spec spec_;
  const std::vector<Origin> origins_;
  const uint32_t most_delta_percent_;
  std::vector<uint32_t> origin_of_;  // By piece.
  std::vector<Access> access_;       // By origin.

  // An order moves down through these, as far as it needs to.
  std::map<uint32_t, Order> undescribed_;
  size_t describing_ = 0;
  std::deque<Order> awaited_;
  std::deque<Order> unrouted_;
  bool opening_ = false;
  std::map<Preparation::Kind, std::deque<Order>> unprepared_;  // None is empty.
  bool awaits_slots_ = false;
  size_t jobs_ = 0;
  bool halted_ = false;
  News news_;
};

}  // namespace rdmad::serve
