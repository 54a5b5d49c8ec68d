#include "client/rdmactl/checkpoint.h"

#include <algorithm>
#include <filesystem>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "client/rdmactl/dcp_sharding.h"
#include "client/rdmactl/input_file.h"
#include "client/rdmactl/model_folder.h"
#include "common/status.h"
#include "common/text.h"

namespace rdmad::ctl {
namespace {

namespace fs = std::filesystem;

class Loader {
 public:
  // Adds the file's tensors, except those that the index assigns to another file, as transformers
  // does.
  absl::Status Add(const fs::path& path, std::set<std::string> wanted,
                   const std::set<std::string>& indexed) {
    RDMAD_ASSIGN_OR_RETURN(Mapping mapping, MapFile(path));
    absl::StatusOr<SafetensorsHeader> header =
        ParseSafetensors({mapping.data(), mapping.size_bytes()});
    const auto placements = header.ok() ? TakeDcpSharding(*header) : header.status();
    if (!placements.ok()) {
      return WithAdvice(WithContext(placements.status(),
                                    Quote(path.string()) + " is not a valid safetensors file"),
                        "Download or save it again");
    }
    for (const StoredTensor& stored : header->tensors) {
      if (wanted.erase(stored.name) == 0 && indexed.contains(stored.name)) continue;
      const auto placed = placements->find(stored.name);
      RDMAD_RETURN_IF_ERROR(AddChunk(path, stored,
                                     placed == placements->end() ? nullptr : &placed->second,
                                     mapping.data() + stored.offset_bytes));
    }
    if (!wanted.empty()) {
      return NotFound("the index puts tensor %s in %s, which lacks it; download the model again",
                      Quote(*wanted.begin()), Quote(path.string()));
    }
    checkpoint_.metadata.merge(header->metadata);
    checkpoint_.mappings.push_back(std::move(mapping));
    return absl::OkStatus();
  }

  absl::StatusOr<Checkpoint> Finish() && {
    for (const Checkpoint::Tensor& tensor : checkpoint_.tensors) {
      const std::string subject = "tensor " + Quote(tensor.name);
      RDMAD_RETURN_IF_ERROR(WithContext(CheckShape(tensor.dtype, tensor.shape), subject));
      std::set<Box> distinct;
      for (const Checkpoint::Chunk& chunk : tensor.chunks) distinct.insert(chunk.box);
      int64_t missing = Box::Whole(tensor.shape).Elements();
      for (const Box& box : distinct) missing = std::max<int64_t>(0, missing - box.Elements());
      if (missing > 0) {
        return NotFound("the shards of %s lack %d elements of its shape %s; get every rank's files",
                        subject, missing, FormatShape(tensor.shape));
      }
    }
    return std::move(checkpoint_);
  }

 private:
  struct Origin {
    size_t tensor;
    std::string file;
    bool sharded;
  };

  absl::Status AddChunk(const fs::path& path, const StoredTensor& stored,
                        const Placement* placement, std::byte* data) {
    const auto [known, is_new] = origins_.try_emplace(
        stored.name, Origin{checkpoint_.tensors.size(), path.string(), placement != nullptr});
    if (is_new) checkpoint_.tensors.push_back({stored.name, stored.dtype, stored.shape});
    Checkpoint::Tensor& tensor = checkpoint_.tensors[known->second.tensor];
    if (!is_new && (placement == nullptr || !known->second.sharded ||
                    tensor.dtype != stored.dtype || tensor.shape.size() != stored.shape.size())) {
      return InvalidArgument(
          "tensor %s is in both %s and %s; name one file, or add an index that chooses",
          Quote(stored.name), Quote(known->second.file), Quote(path.string()));
    }
    const Box box = placement == nullptr ? Box::Whole(stored.shape) : placement->box;
    for (size_t d = 0; placement != nullptr && d < box.dimensions(); ++d) {
      tensor.shape[d] =
          std::max({tensor.shape[d], box.end(d), placement->global_shape.value_or(box.extent)[d]});
    }
    tensor.chunks.push_back({box, data});
    return absl::OkStatus();
  }

  Checkpoint checkpoint_;
  std::map<std::string, Origin> origins_;
};

absl::StatusOr<Checkpoint> LoadSelection(const fs::path& folder, const Selection& selection) {
  std::set<std::string> indexed;
  for (const auto& [name, tensors] : selection) indexed.insert(tensors.begin(), tensors.end());
  Loader loader;
  for (const auto& [name, tensors] : selection) {
    RDMAD_RETURN_IF_ERROR(loader.Add(folder / name, tensors, indexed));
  }
  return std::move(loader).Finish();
}

absl::StatusOr<Checkpoint> LoadWithConfig(const fs::path& folder, const Selection& selection) {
  RDMAD_ASSIGN_OR_RETURN(Checkpoint checkpoint, LoadSelection(folder, selection));
  RDMAD_ASSIGN_OR_RETURN(ConfigFiles configs, FindConfigFiles(folder, selection));
  for (auto& [name, text] : configs) checkpoint.metadata[name] = std::move(text);
  return checkpoint;
}

}  // namespace

absl::StatusOr<Checkpoint> Checkpoint::Open(const std::string& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) {
    RDMAD_ASSIGN_OR_RETURN(ModelFiles files, FindModelFiles(path));
    RDMAD_ASSIGN_OR_RETURN(Checkpoint checkpoint, LoadWithConfig(path, files.selection));
    checkpoint.unused_files = std::move(files.unused);
    return checkpoint;
  }
  const fs::path file = path;
  if (IsWholeModelFile(file)) return LoadWithConfig(file.parent_path(), {{file.filename(), {}}});
  if (!absl::EndsWith(path, ".json")) return LoadSelection({}, {{path, {}}});
  RDMAD_ASSIGN_OR_RETURN(const Selection listed, ReadIndex(path));
  return LoadWithConfig(file.parent_path(), listed);
}

}  // namespace rdmad::ctl
