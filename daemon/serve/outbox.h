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

// One stream's pieces from when they are ready until the reader has done with them. A read cannot
// be held back once its piece is offered, so this is also where --rate-limit applies.
class Outbox final : public Activity {
 public:
  // What a reader was told to expect, and where.
  struct Offered {
    Slice bytes;
    uint64_t checksum = 0;
  };

  // `throttle` must outlive this. `on_cleared` is called when it has let more pieces through.
  Outbox(std::shared_ptr<Mailbox> owner, engine::Throttle& throttle, ModelKey model,
         std::function<void()> on_cleared);

  void Add(std::vector<Ready> ready);

  bool has_offers() const { return !cleared_.empty(); }

  // Whether it has no piece that is waiting for the reader, or for the limit.
  bool is_empty() const { return throttled_.empty() && cleared_.empty() && slots_.empty(); }

  // Moves those offers into `answer`.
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
  std::vector<RegionRef> standing_;                   // Those that a batch need not name again.
  uint64_t batches_ = 0;
  std::vector<Entry> offered_;  // By piece.
};

}  // namespace rdmad::serve
