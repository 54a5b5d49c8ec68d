#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "daemon/engine/throttle.h"
#include "daemon/serve/preparation.h"

namespace rdmad::serve {

// Holds one stream's pieces from when they are ready until the reader has finished with them. A
// one-sided read cannot be delayed once its piece is offered, so --rate-limit is applied here.
class Outbox final : public Activity {
 public:
  // What a reader was told to expect, and where.
  struct Offered {
    Slice bytes;
    uint64_t checksum = 0;
  };

  // `throttle` must outlive this. `on_cleared` is called when the throttle has let more pieces
  // through.
  Outbox(std::shared_ptr<Mailbox> owner, engine::Throttle& throttle, ModelKey model,
         std::function<void()> on_cleared);

  void Add(std::vector<Ready> ready);

  bool has_offers() const { return !cleared_.empty(); }

  // Whether no piece is waiting for the reader or for the rate limit.
  bool is_empty() const { return throttled_.empty() && cleared_.empty() && slots_.empty(); }

  // Moves the offers that the throttle has let through into `answer`.
  void Write(wire::Offers& answer);

  // Frees the slots of a batch that the reader has finished with.
  void Finish(uint64_t batch) { slots_.erase(batch); }

  // Nothing unless that piece has been offered whole, and is still there.
  std::optional<Offered> Find(uint32_t piece) const;

 private:
  struct Entry {
    std::weak_ptr<const Region> region;
    uint64_t offset_bytes = 0;
    uint64_t size_bytes = 0;
    uint64_t checksum = 0;
  };

  void WriteBatch(wire::Offers::Batch& batch);
  void AskThrottle();

  engine::Throttle& throttle_;
  const ModelKey model_;
  const std::function<void()> on_cleared_;

  std::deque<Ready> throttled_;
  bool asking_ = false;
  std::deque<Ready> cleared_;
  uint64_t cleared_bytes_ = 0;

  std::map<uint64_t, std::vector<RegionRef>> slots_;  // By batch.
  std::vector<RegionRef> standing_;  // The regions that a batch may use without naming them again.
  uint64_t batches_ = 0;
  std::vector<Entry> offered_;  // By piece.
};

}  // namespace rdmad::serve
