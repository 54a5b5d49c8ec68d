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
#include "daemon/serve/entrances.h"
#include "daemon/serve/preparation.h"

namespace rdmad::serve {

// A node's slot pools. A GPU's slots lie in its pack space.
struct SlotPools {
  std::shared_ptr<engine::SlotPool> on_host = std::make_shared<engine::SlotPool>();
  std::map<std::string, std::shared_ptr<engine::SlotPool>> by_gpu;
};

// Turns one stream's orders into pieces that are ready to be read.
//
// In a steady step each piece lies in place in its origin, with a known checksum, so all are ready
// as soon as the origins are exposed. Other pieces pass through up to three waits: for the reader
// to describe them, for them to reach this relay, and for a worker to prepare them.
class Supply final : public Activity {
 public:
  // What has happened since the last TakeNews.
  struct News {
    std::vector<Ready> ready;
    std::vector<uint32_t> declined;
    std::optional<Finding> host_staging;

    // After any of these is set, no more pieces become ready.
    absl::Status damage;
    std::optional<Obstacle> obstacle;
    absl::Status error;  // A bad request, or a failure of this node.
  };

  struct Spec {
    std::string reader;  // The reader's node name.
    uint64_t ticket = 0;
    Ports ports;
    std::shared_ptr<gpu::Gpus> gpus;
    SlotPools* slots = nullptr;     // Must outlive the Supply.
    std::function<void()> on_news;  // Called after background work has made news.
  };

  Supply(std::shared_ptr<Mailbox> owner, Spec spec, Orders orders);

  News TakeNews() { return std::exchange(news_, {}); }

  // The pieces that the reader should describe next. Empty while enough described pieces are still
  // being prepared.
  std::vector<uint32_t> ListUndescribed() const;
  void Describe(const wire::Read& request);

  // Looks for pieces that have reached this relay. Returns what the rest are waiting for, or NONE
  // if no piece is awaited.
  wire::Offers::Wait Poll();

  const Origin& OriginOf(uint32_t piece) const { return origins_[origin_of_[piece]]; }

  // Whether this node wants back a copy that the reader has been offered.
  bool IsWithdrawn() const;

 private:
  using Place = Entrances::Place;

  // An order's next step: to open a Place, to be read where it is (AsItIs), or to be prepared.
  struct AsItIs {};
  using Way = std::variant<Place, AsItIs, Preparation::Kind>;

  void Advance();
  void Route(Order order);
  Way FindWay(Order& order);
  std::optional<Way> FindWayFromGpu(Order& order, bool is_ready) const;
  void OnOpened(Entrances::News news);
  void PollRank(std::deque<Order>& awaited);
  void StartJob();
  void RunJob(Preparation job);
  void OnPrepared(Prepared prepared);
  void OnError(const absl::Status& error) override;
  void Halt();
  size_t CountUnprepared() const;

  const Spec spec_;
  const std::vector<Origin> origins_;
  const uint32_t most_delta_percent_;
  std::vector<uint32_t> origin_of_;                 // By piece.
  std::vector<std::optional<uint64_t>> gpu_bytes_;  // By origin, as first seen.
  std::optional<Entrances> entrances_;

  // An order passes through these members in sequence, skipping those that it does not need.
  std::map<uint32_t, Order> undescribed_;
  size_t describing_ = 0;
  std::map<int, std::deque<Order>> awaited_;  // By rank. None is empty.
  std::deque<Order> unrouted_;
  std::vector<Order> shut_out_;                                // Waiting for a place to open.
  std::map<Preparation::Kind, std::deque<Order>> unprepared_;  // None is empty.
  bool awaits_slots_ = false;
  size_t jobs_ = 0;
  bool halted_ = false;
  News news_;
};

}  // namespace rdmad::serve
