#include "tests/sim/scale/stamps.h"

#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/hash/hash.h"

namespace rdmad::test {
namespace {

absl::flat_hash_map<const std::byte*, uint64_t> stamps;
uint64_t stamps_made = 0;
uint64_t generation = 0;

}  // namespace

uint64_t FirstStampOf(uint64_t segment, uint64_t offset_bytes, uint64_t size_bytes) {
  return absl::HashOf(segment, offset_bytes, size_bytes, generation);
}

uint64_t StampOf(const Slice& slice) {
  const auto found = stamps.find(slice.data());
  if (found != stamps.end()) return found->second + slice.size_bytes;
  return FirstStampOf(slice.segment->id(), slice.offset_bytes, slice.size_bytes);
}

void SetStamp(const Slice& slice, uint64_t stamp) {
  stamps[slice.data()] = stamp - slice.size_bytes;
}

uint64_t NewStamp() { return absl::HashOf(++stamps_made); }

void ForgetStamps() {
  const size_t count = stamps.size();
  stamps.clear();
  stamps.reserve(count);  // Or some simulated thread would be charged for its growth.
  ++generation;
}

}  // namespace rdmad::test
