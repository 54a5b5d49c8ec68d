#pragma once

#include <cstddef>
#include <span>

namespace rdmad::gpu {

// As EncodeDelta. `room` must start on an even address.
struct EncodeOp {
  const std::byte* base = nullptr;
  std::span<const std::byte> changed;
  std::span<std::byte> room;
};

// As ApplyDelta, but a bad delta is not noticed. Both must start on even addresses.
struct PatchOp {
  std::span<const std::byte> delta;
  std::span<std::byte> piece;
};

}  // namespace rdmad::gpu
