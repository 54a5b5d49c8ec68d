#include "client/rdmactl/checkpoint.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "client/rdmactl/dcp_sharding.h"
#include "common/status.h"
#include "common/text.h"
#include "common/unique_fd.h"

namespace rdmad::ctl {
namespace {

namespace fs = std::filesystem;

constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kUsualIndex = "model.safetensors.index.json";

// From a file's name to the tensors that an index puts in it, if there is an index.
using Selection = std::map<std::string, std::set<std::string>>;

absl::StatusOr<Mapping> MapFile(const fs::path& path) {
  const std::string what = "cannot read " + Quote(path.string());
  const UniqueFd fd(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));  // A FIFO would block.
  struct stat info = {};
  if (!fd.valid() || fstat(fd.get(), &info) != 0) {
    const absl::Status error = ErrnoError(errno, what);
    const bool dangling = absl::IsNotFound(error) && lstat(path.c_str(), &info) == 0;
    return WithAdvice(error, dangling ? "It is a link to a missing file; download the model again"
                                      : "Check the path");
  }
  if (!S_ISREG(info.st_mode)) return InvalidArgument("%s: it is not a regular file", what);
  absl::StatusOr<Mapping> mapping = Mapping::Of(fd.get(), Access::kReadOnly);
  if (!mapping.ok()) return WithContext(mapping.status(), what);
  return mapping;
}

absl::StatusOr<Selection> ReadIndex(const fs::path& path) {
  RDMAD_ASSIGN_OR_RETURN(const Mapping text, MapFile(path));
  const char* begin = reinterpret_cast<const char*>(text.data());
  nlohmann::json index;
  try {
    index = nlohmann::json::parse(begin, begin + text.size_bytes());
  } catch (const nlohmann::json::exception& error) {
    return InvalidArgument("index %s is not JSON in UTF-8: %s; fix it, or download it again",
                           Quote(path.string()), error.what());
  }
  const auto weights = index.find("weight_map");
  if (weights == index.end() || !weights->is_object() || weights->empty()) {
    return InvalidArgument("index %s has no weight_map of tensors; download it again",
                           Quote(path.string()));
  }
  Selection selection;
  for (const auto& [tensor, file] : weights->get_ref<const nlohmann::json::object_t&>()) {
    const std::string name = file.is_string() ? file.get<std::string>() : "";
    const fs::path relative = fs::path(name).lexically_normal();
    if (name.empty() || absl::StrContains(name, '\0') || relative.is_absolute() ||
        *relative.begin() == "..") {
      return InvalidArgument(
          "index %s puts tensor %s in %s, which is not a file inside its folder; fix the index",
          Quote(path.string()), Quote(tensor), Quote(name));
    }
    selection[relative.string()].insert(tensor);
  }
  return selection;
}

// Hidden files are left out: "._model.safetensors", for one, is a Mac's note about another file.
absl::StatusOr<std::set<std::string>> ListNames(const fs::path& folder, absl::string_view suffix) {
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    const std::string name = entry->path().filename().string();
    std::error_code ignored;
    if (name[0] != '.' && absl::EndsWith(name, suffix) && !entry->is_directory(ignored))
      names.insert(name);
  }
  if (error) return ErrnoError(error.value(), "cannot list " + Quote(folder.string()));
  return names;
}

absl::StatusOr<Selection> SelectFiles(const fs::path& folder, const std::set<std::string>& files) {
  RDMAD_ASSIGN_OR_RETURN(const auto indexes, ListNames(folder, ".safetensors.index.json"));
  const bool has_single = files.contains(kSingleFile);
  if (indexes.contains(kUsualIndex) || (indexes.size() == 1 && !has_single)) {
    absl::StatusOr<Selection> listed =
        ReadIndex(folder / (indexes.size() == 1 ? *indexes.begin() : kUsualIndex));
    // As in transformers, model.safetensors beats an index that is left over from another save.
    if (!has_single || (listed.ok() && listed->contains(kSingleFile))) return listed;
  }
  if (has_single) return Selection{{kSingleFile, {}}};
  if (files.empty()) {
    return NotFound(
        "folder %s has no .safetensors file; name a model's folder, and convert .bin or .pt "
        "weights first",
        Quote(folder.string()));
  }
  Selection all;
  for (const std::string& name : files) all[name];
  return all;
}

// With no index, only the names can show that one of "model-00002-of-00003.safetensors" is missing.
absl::Status CheckNumbering(const fs::path& folder, const Selection& selection) {
  constexpr absl::string_view kOf = "-of-";
  std::map<int, int> files_by_total;
  for (const auto& [name, tensors] : selection) {
    const absl::string_view stem = absl::StripSuffix(name, ".safetensors");
    const size_t of = stem.rfind(kOf);
    int total = 0;
    // A DCP rank writes only those of the series that it has something for.
    if (tensors.empty() && !absl::StartsWith(name, "shard-") && of != absl::string_view::npos &&
        absl::SimpleAtoi(stem.substr(of + kOf.size()), &total)) {
      ++files_by_total[total];
    }
  }
  for (const auto& [total, count] : files_by_total) {
    if (count >= total) continue;
    return NotFound("folder %s has only %d of a series of %d files; get the rest, or name one file",
                    Quote(folder.string()), count, total);
  }
  return absl::OkStatus();
}

class Loader {
 public:
  // Takes every tensor but those that the index puts elsewhere, as transformers would.
  absl::Status Add(const fs::path& path, std::set<std::string> wanted,
                   const std::set<std::string>& indexed = {}) {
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

}  // namespace

absl::StatusOr<Checkpoint> Checkpoint::Open(const std::string& path) {
  Loader loader;
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) {
    RDMAD_RETURN_IF_ERROR(loader.Add(path, {}));
    return std::move(loader).Finish();
  }
  RDMAD_ASSIGN_OR_RETURN(const auto files, ListNames(path, ".safetensors"));
  RDMAD_ASSIGN_OR_RETURN(const Selection selection, SelectFiles(path, files));
  RDMAD_RETURN_IF_ERROR(CheckNumbering(path, selection));
  std::set<std::string> indexed;
  for (const auto& [name, tensors] : selection) indexed.insert(tensors.begin(), tensors.end());
  for (const auto& [name, tensors] : selection) {
    RDMAD_RETURN_IF_ERROR(loader.Add(fs::path(path) / name, tensors, indexed));
  }
  RDMAD_ASSIGN_OR_RETURN(Checkpoint checkpoint, std::move(loader).Finish());
  for (const std::string& name : files) {
    if (!selection.contains(name)) checkpoint.unused_files.push_back(name);
  }
  return checkpoint;
}

}  // namespace rdmad::ctl
