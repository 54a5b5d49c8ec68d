#pragma once

#include <map>
#include <string>
#include <vector>

#include "client/rdmactl/safetensors.h"
#include "common/mapping.h"

namespace rdmad::ctl {

// The weights in a safetensors file or a Hugging Face folder, mapped read-only.
struct Checkpoint {
  struct Tensor {
    StoredTensor stored;
    std::byte* data = nullptr;
  };

  // In a folder: the files that its index lists, or else model.safetensors, or else every
  // *.safetensors file. Other files are left alone.
  static absl::StatusOr<Checkpoint> Open(const std::string& path);

  std::vector<Tensor> tensors;
  std::map<std::string, std::string> metadata;
  std::vector<std::string> unused_files;  // Safetensors files that were passed over.
  std::vector<Mapping> mappings;
};

}  // namespace rdmad::ctl
