#pragma once

// The safetensors format: a little-endian 64-bit length, a JSON header of that length, and then
// the tensors' bytes with nothing between or after them.

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "rdmad/dtype.h"

namespace rdmad {

// Metadata keys of the sharded form that torch.distributed.checkpoint (DCP) writes. The sharding is
// JSON, with an object for each tensor. DCP records only offsets there, and we add the global
// shape.
inline constexpr const char* kDcpVersion = "DCP_VERSION";
inline constexpr const char* kDcpSharding = "DCP_SHARDING_INFO";
inline constexpr const char* kDcpOffsets = "saved_offsets";
inline constexpr const char* kDcpGlobalShape = "global_shape";

struct StoredTensor {
  std::string name;
  DType dtype = DType::kU8;
  std::vector<int64_t> shape;
  uint64_t offset_bytes = 0;  // From the start of the file.
  uint64_t size_bytes = 0;
};

struct SafetensorsHeader {
  std::vector<StoredTensor> tensors;
  std::map<std::string, std::string> metadata;
};

// Parses and validates an untrusted file. Tensors are returned in the order of their bytes.
absl::StatusOr<SafetensorsHeader> ParseSafetensors(std::span<const std::byte> file);

// Sets each tensor's size and aligned offset, and returns the bytes that start the file.
absl::StatusOr<std::string> LayOutSafetensors(SafetensorsHeader& header);

}  // namespace rdmad
