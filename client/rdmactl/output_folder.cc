#include "client/rdmactl/output_folder.h"

#include <array>
#include <cstdint>
#include <memory>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/rdmactl/file_series.h"
#include "client/rdmactl/input_file.h"
#include "common/status.h"
#include "common/text.h"
#include "kernels/checksum.h"

namespace rdmad::ctl {
namespace {

namespace fs = std::filesystem;

// What loaders open when they are given a folder. transformers applies an adapter that it finds
// there, and vLLM follows an index even where there is a model.safetensors.
constexpr std::array kLoadedFiles = {kModelConfig,
                                     kGenerationConfig,
                                     kAdapterConfig,
                                     "model.safetensors",
                                     "model.safetensors.index.json",
                                     "adapter_model.safetensors"};
// Loaders open these only if there is no whole model in safetensors.
constexpr std::array kFallbackFiles = {"pytorch_model.bin", "pytorch_model.bin.index.json",
                                       "adapter_model.bin"};

std::string WeightsName(const Sharding& sharding, const ConfigFiles& configs) {
  std::string stem = configs.contains(kAdapterConfig) ? "adapter_model" : "model";
  if (sharding.world_size() > 1) {
    absl::StrAppend(&stem, "-rank-", sharding.rank(), "-of-", sharding.world_size());
  }
  return absl::StrCat(stem, kSafetensorsSuffix);
}

// A backup is named by its contents, so that ranks that race to make it write the same file.
fs::path BackupPath(const fs::path& path, const Mapping& contents) {
  const auto hash = static_cast<uint32_t>(Checksum({contents.data(), contents.size_bytes()}));
  return absl::StrFormat("%s.old-%08x", path.string(), hash);
}

}  // namespace

OutputFolder::OutputFolder(fs::path path, const Sharding& sharding, ConfigFiles configs)
    : path_(std::move(path)),
      configs_(std::move(configs)),
      weights_name_(WeightsName(sharding, configs_)) {}

std::vector<std::string> OutputFolder::config_paths() const {
  std::vector<std::string> paths;
  paths.reserve(configs_.size());
  for (const auto& [name, text] : configs_) paths.push_back(path_ / name);
  return paths;
}

absl::StatusOr<std::vector<std::string>> OutputFolder::Publish(OutputFile& weights) const {
  std::vector<std::string> warnings;
  std::vector<std::unique_ptr<OutputFile>> files;
  for (const auto& [name, text] : configs_) {
    const fs::path path = path_ / name;
    const absl::StatusOr<Mapping> old = MapFile(path);
    if (!absl::IsNotFound(old.status())) {
      RDMAD_RETURN_IF_ERROR(WithAdvice(old.status(), "Move it away, or choose another folder"));
      if (TextOf(*old) == text) continue;
      const fs::path backup = BackupPath(path, *old);
      RDMAD_ASSIGN_OR_RETURN(files.emplace_back(), OutputFile::CreateWith(backup, TextOf(*old)));
      warnings.push_back(absl::StrCat(Quote(path.string()),
                                      " differed from this version's, and is kept as ",
                                      Quote(backup.filename().string())));
    }
    RDMAD_ASSIGN_OR_RETURN(files.emplace_back(), OutputFile::CreateWith(path, text));
  }
  RDMAD_RETURN_IF_ERROR(weights.Flush());
  for (const auto& file : files) RDMAD_RETURN_IF_ERROR(file->Publish());
  RDMAD_RETURN_IF_ERROR(weights.Publish());

  if (const std::vector<std::string> names = ListMisleadingFiles(); !names.empty()) {
    warnings.push_back(absl::StrCat(
        Quote(path_.string()), " also holds ", ListSome(names, names.size()),
        ", which did not come with this version and which a loader may use. Remove what does not "
        "belong with these weights, or pull into an empty folder"));
  }
  const auto config = configs_.find(kModelConfig);
  if (config != configs_.end() && absl::StrContains(config->second, R"("transformers_weights")")) {
    warnings.push_back(absl::StrCat("config.json sets transformers_weights, so transformers loads ",
                                    "the file named there. Remove that entry to load ",
                                    weights_name_));
  }
  return warnings;
}

std::vector<std::string> OutputFolder::ListMisleadingFiles() const {
  std::vector<std::string> names(kLoadedFiles.begin(), kLoadedFiles.end());
  if (std::erase(names, weights_name_) == 0) {
    names.insert(names.end(), kFallbackFiles.begin(), kFallbackFiles.end());
  }
  std::erase_if(names, [this](const std::string& name) {
    std::error_code ignored;
    return configs_.contains(name) || !fs::exists(path_ / name, ignored);
  });
  return names;
}

}  // namespace rdmad::ctl
