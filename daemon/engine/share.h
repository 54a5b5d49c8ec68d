#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>

namespace rdmad::engine {

// One stream's share of the bytes that a model may have in flight on a node. A NIC divides its
// speed among streams by what each has in flight, and every byte in flight delays the next hop of a
// relay. So a model's streams divide a fixed amount among them, by weight. Shares of one Total may
// be on different threads, but each Share is for one thread at a time.
class Share {
 public:
  using Total = std::shared_ptr<std::atomic<uint64_t>>;

  explicit Share(Total total) : total_(std::move(total)) {}
  Share(const Share&) = delete;
  Share& operator=(const Share&) = delete;
  ~Share() { *total_ -= weight_; }

  // Sets this stream's weight, and returns its part of `amount`. A stream that is alone has no
  // limit.
  uint64_t Claim(uint64_t weight, uint64_t amount) {
    const uint64_t total = *total_ += weight - std::exchange(weight_, weight);
    if (total == weight) return UINT64_MAX;
    return static_cast<uint64_t>(static_cast<double>(amount) * static_cast<double>(weight) /
                                 static_cast<double>(total));
  }

 private:
  const Total total_;
  uint64_t weight_ = 0;
};

}  // namespace rdmad::engine
