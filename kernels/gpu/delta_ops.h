#pragma once

#include <cstddef>
#include <span>

namespace rdmad::gpu {

// The GPU's form of EncodeDelta. `room` must start on an even address.
struct EncodeOp {
  const std::byte* base = nullptr;
  std::span<const std::byte> changed;
  std::span<std::byte> room;
};

// The GPU's form of ApplyDelta, which does not detect a malformed delta. Both spans must start on
// even addresses.
struct PatchOp {
  std::span<const std::byte> delta;
  std::span<std::byte> piece;
};

}  // namespace rdmad::gpu
