#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"

namespace rdmad {

enum class Access : uint8_t { kReadOnly, kReadWrite };

// A shared mapping of a whole file. A forked child does not inherit it.
class Mapping {
 public:
  Mapping() = default;

  // `fd` may be closed afterwards. An empty file gives a null mapping.
  static absl::StatusOr<Mapping> Of(int fd, Access access);

  std::byte* data() const { return data_.get(); }
  uint64_t size_bytes() const { return data_ ? data_.get_deleter().size_bytes : 0; }

 private:
  struct Unmap {
    size_t size_bytes;
    void operator()(std::byte* data) const;
  };

  std::unique_ptr<std::byte, Unmap> data_;
};

}  // namespace rdmad
