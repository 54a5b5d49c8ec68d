#pragma once

#include <nanobind/ndarray.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "client/python/native/bridge.h"
#include "rdmad/client.h"

namespace rdmad::python {

inline bool HoldsBytes(const Shard& shard) { return std::ranges::count(shard.shape, 0) == 0; }

// Converts Python arrays to the C++ client's shards, and keeps the arrays alive.
class ShardList {
 public:
  // What the array itself does not tell. _core.pyi describes the fields.
  struct Facts {
    std::vector<int64_t> global_shape;
    std::vector<int64_t> offset;
    std::optional<std::pair<uintptr_t, uint64_t>> allocation;
    std::optional<DType> dtype;
    std::optional<DType> cast_to;
    bool per_rank = false;
    bool declare_only = false;
    uintptr_t stream = 0;
    std::optional<Fp8Scale> fp8;
  };

  explicit ShardList(bool writable) : writable_(writable) {}

  // A name's shards must be added one after another.
  void Add(nb::handle name, nb::handle array, Facts facts);

  // Removes each name whose shards are exactly the same memory as an earlier name's, and returns
  // those names as aliases. Names that hold no bytes are never tied, whatever their addresses.
  std::map<std::string, std::string> RemoveTies();

  const std::vector<Shard>& shards() const { return shards_; }

 private:
  absl::Status Read(nb::handle array, Facts facts, Shard& shard);

  const bool writable_;
  std::vector<nb::ndarray<nb::ro>> arrays_;
  std::vector<Shard> shards_;
};

}  // namespace rdmad::python
