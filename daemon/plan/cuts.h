#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "daemon/wire/peer.pb.h"
#include "kernels/box.h"

namespace rdmad::plan {

// A box within one shard of a part.
struct Cut {
  uint32_t shard = 0;
  Box box;
};

using ShardList = std::shared_ptr<const std::vector<uint32_t>>;

// A list of cuts. Resharding a large model makes millions of cuts, but few distinct boxes, so the
// list is stored as series, which share their lists of shards.
class Cuts {
 public:
  // The same box of each of some shards.
  struct Series {
    Box box;
    std::span<const uint32_t> shards;  // Not empty.
    ShardList owner;                   // Keeps `shards` alive.
  };

  // Yields cuts by value.
  class Iterator {
   public:
    explicit Iterator(const Series* series) : series_(series) {}

    Cut operator*() const { return {series_->shards[index_], series_->box}; }
    Iterator& operator++() {
      if (++index_ == series_->shards.size()) *this = Iterator(series_ + 1);
      return *this;
    }
    bool operator==(const Iterator&) const = default;

   private:
    const Series* series_;
    size_t index_ = 0;
  };

  Cuts() = default;
  Cuts(const std::vector<Cut>& cuts);  // NOLINT(google-explicit-constructor): the same list.

  // Does not validate. Pass cuts from a peer to LocatePiece before using them.
  static Cuts Read(const wire::Piece& message);
  void Write(wire::Piece& message) const;

  void Add(Series series);
  void push_back(const Cut& cut);

  const std::vector<Series>& series() const { return series_; }
  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  Iterator begin() const { return Iterator(series_.data()); }
  Iterator end() const { return Iterator(series_.data() + series_.size()); }

 private:
  std::vector<Series> series_;
  size_t size_ = 0;
};

}  // namespace rdmad::plan
