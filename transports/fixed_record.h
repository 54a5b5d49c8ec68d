#pragma once

#include <bit>
#include <cstring>
#include <string>
#include <type_traits>

#include "common/status.h"

namespace rdmad {

// A struct that is sent as its in-memory bytes. It must be little-endian and have no padding.
template <typename T>
concept FixedRecord =
    std::has_unique_object_representations_v<T> && std::endian::native == std::endian::little;

template <FixedRecord T>
std::string EncodeRecord(const T& record) {
  return {reinterpret_cast<const char*>(&record), sizeof(T)};
}

template <FixedRecord T>
absl::StatusOr<T> DecodeRecord(const std::string& bytes) {
  if (bytes.size() != sizeof(T)) {
    return InvalidArgument("the peer's address has %d bytes, not %d", bytes.size(), sizeof(T));
  }
  T record;
  std::memcpy(&record, bytes.data(), sizeof(T));
  return record;
}

}  // namespace rdmad
