#pragma once

#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "kernels/checksum.h"

namespace rdmad::plan {

// A fingerprint as messages carry it.
using ContentId = std::string;

inline ContentId ContentIdOf(absl::string_view bytes) {
  const Fingerprint fingerprint = FingerprintOf(bytes);
  return {reinterpret_cast<const char*>(&fingerprint), sizeof(fingerprint)};
}

// A serialised description of any size, such as a layout, named by its content.
struct Document {
  explicit Document(std::string content) : bytes(std::move(content)), id(ContentIdOf(bytes)) {}

  std::string bytes;
  ContentId id;
};

using DocumentRef = std::shared_ptr<const Document>;

}  // namespace rdmad::plan
