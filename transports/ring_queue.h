#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

namespace rdmad {

// A FIFO queue that allocates only when it grows beyond its largest size so far. A std::deque
// allocates every few elements. Growing moves the elements.
template <typename T>
class RingQueue {
 public:
  RingQueue() = default;

  // Leaves `other` empty.
  RingQueue(RingQueue&& other) noexcept
      : slots_(std::move(other.slots_)),
        first_(std::exchange(other.first_, 0)),
        size_(std::exchange(other.size_, 0)) {}

  bool empty() const { return size_ == 0; }
  size_t size() const { return size_; }

  // Index 0 is the oldest element.
  T& operator[](size_t index) { return slots_[SlotOf(index)]; }
  T& front() { return slots_[first_]; }

  void Push(T value) {
    if (size_ == slots_.size()) Grow();
    slots_[SlotOf(size_++)] = std::move(value);
  }

  // Removes and returns the oldest element. Its slot keeps the moved-from value.
  T Pop() {
    --size_;
    return std::move(slots_[std::exchange(first_, SlotOf(1))]);
  }

 private:
  static constexpr size_t kFirstCapacity = 8;

  size_t SlotOf(size_t index) const { return (first_ + index) & (slots_.size() - 1); }

  void Grow() {
    std::vector<T> larger(std::max(kFirstCapacity, 2 * size_));
    for (size_t i = 0; i < size_; ++i) larger[i] = std::move((*this)[i]);
    slots_ = std::move(larger);
    first_ = 0;
  }

  std::vector<T> slots_;  // Its size is zero or a power of two.
  size_t first_ = 0;
  size_t size_ = 0;
};

}  // namespace rdmad
