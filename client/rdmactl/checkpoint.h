#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/mapping.h"
#include "kernels/box.h"

namespace rdmad::ctl {

// The weights in a safetensors file or a Hugging Face folder, mapped read-only.
struct Checkpoint {
  // A box of a tensor, dense and row-major. Only a sharded DCP checkpoint has several for a tensor.
  struct Chunk {
    Box box;
    std::byte* data = nullptr;
  };
  struct Tensor {
    std::string name;
    DType dtype = DType::kU8;
    std::vector<int64_t> shape;
    std::vector<Chunk> chunks;
  };

  // `path` is a safetensors file, an index of several, or a folder that holds one model.
  static absl::StatusOr<Checkpoint> Open(const std::string& path);

  std::vector<Tensor> tensors;
  std::map<std::string, std::string> metadata;  // The files' metadata, and the configuration files.
  std::vector<std::string> unused_files;        // Safetensors files that are not part of the model.
  std::vector<Mapping> mappings;
};

}  // namespace rdmad::ctl
