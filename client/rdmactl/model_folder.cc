#include "client/rdmactl/model_folder.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/rdmactl/file_series.h"
#include "client/rdmactl/input_file.h"
#include "client/rdmactl/store_records.h"
#include "common/status.h"
#include "common/text.h"

namespace rdmad::ctl {
namespace {

namespace fs = std::filesystem;

using FileNames = std::set<std::string>;

constexpr absl::string_view kIndexSuffix = ".safetensors.index.json";
constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kPickledAdapter = "adapter_model.bin";
constexpr const char* kUsualStem = "model";
constexpr const char* kPeftStem = "adapter_model";

// A model that one file identifies: its index, or model.safetensors.
struct NamedModel {
  std::string name;
  std::string stem;
  Selection selection;
};

// Mistral's repositories have the model a second time, under its own engine's names.
bool IsMistralCopy(absl::string_view stem) { return absl::StartsWith(stem, "consolidated"); }

bool IsAdapterFile(absl::string_view stem) {
  return stem == kPeftStem || stem == "adapters" || stem == "pytorch_lora_weights" ||
         stem == kPickledAdapter;
}

// Skips hidden files, such as the "._model.safetensors" in which macOS keeps attributes.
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

absl::Status TwoModels(const std::string& one, const std::string& other) {
  const bool adapter =
      IsAdapterFile(FileName::Parse(one).stem) != IsAdapterFile(FileName::Parse(other).stem);
  return InvalidArgument(
      "it holds two candidate models, %s and %s. To choose one, give the path of its file or of "
      "its index in place of the folder's, or move the other away%s",
      Quote(one), Quote(other),
      adapter ? ". To push a model with its adapter, merge them and save the result first" : "");
}

absl::StatusOr<std::vector<NamedModel>> ListNamedModels(const fs::path& folder,
                                                        const FileNames& files) {
  RDMAD_ASSIGN_OR_RETURN(FileNames indexes, ListNames(folder, kIndexSuffix));
  const bool has_single = files.contains(kSingleFile);
  if (has_single || indexes.contains(kUsualStem + std::string(kIndexSuffix))) {
    std::erase_if(indexes, [](const std::string& name) { return IsMistralCopy(name); });
  }
  std::vector<NamedModel> models;
  for (const std::string& name : indexes) {
    absl::StatusOr<Selection> listed = ReadIndex(folder / name);
    const auto is_present = [&](const auto& file) {
      std::error_code ignored;
      return fs::exists(fs::symlink_status(folder / file.first, ignored));
    };
    // When transformers saves a single file over shards, it leaves their stale index behind.
    if (has_single &&
        (listed.ok() ? std::ranges::none_of(*listed, is_present) : files.size() == 1)) {
      continue;
    }
    RDMAD_RETURN_IF_ERROR(listed.status());
    models.push_back(
        {name, std::string(absl::StripSuffix(name, kIndexSuffix)), *std::move(listed)});
  }
  const auto lists_single = [](const NamedModel& model) {
    return model.selection.contains(kSingleFile);
  };
  if (has_single && std::ranges::none_of(models, lists_single)) {
    models.push_back({kSingleFile, kUsualStem, {{kSingleFile, {}}}});
  }
  return models;
}

// Fails if the folder also has another save of the model, or an adapter. Files with other stems,
// such as optimizer.safetensors or model.fp16.safetensors, are fine: no loader would take them for
// the model.
absl::Status CheckNoRival(const NamedModel& model, const FileNames& files) {
  std::vector<Series> own;
  for (const auto& [name, tensors] : model.selection) own.push_back(FileName::Parse(name).series());
  for (const std::string& name : files) {
    const Series series = FileName::Parse(name).series();
    if (std::ranges::count(own, series) > 0) continue;
    if (series.stem == model.stem || series.stem == kUsualStem || IsAdapterFile(series.stem)) {
      return TwoModels(model.name, name);
    }
  }
  return absl::OkStatus();
}

// Files without an index make one model together, unless their names show two saves.
absl::Status CheckOneSave(const FileNames& files) {
  const std::string& first = *files.begin();
  const std::string first_stem = FileName::Parse(first).stem;
  std::map<std::string, std::string> by_stem;
  std::map<int, std::string> by_rank;
  for (const std::string& name : files) {
    const FileName file = FileName::Parse(name);
    if (IsAdapterFile(file.stem) != IsAdapterFile(first_stem) ||
        IsMistralCopy(file.stem) != IsMistralCopy(first_stem)) {
      return TwoModels(first, name);
    }
    const std::string& namesake = by_stem.try_emplace(file.stem, name).first->second;
    if (FileName::Parse(namesake).series() != file.series()) return TwoModels(namesake, name);
    if (!file.rank) continue;
    const std::string& sibling = by_rank.try_emplace(*file.rank, name).first->second;
    if (FileName::Parse(sibling).total != file.total) return TwoModels(sibling, name);
  }
  return absl::OkStatus();
}

absl::StatusOr<Selection> SelectFiles(const fs::path& folder, const FileNames& files,
                                      std::vector<NamedModel> named) {
  if (named.size() > 1) return TwoModels(named[0].name, named[1].name);
  if (named.size() == 1) {
    RDMAD_RETURN_IF_ERROR(CheckNoRival(named[0], files));
    return std::move(named[0].selection);
  }
  if (files.empty()) {
    return NotFound(
        "it has no .safetensors file; name a model's folder, and convert .bin or .pt weights "
        "first");
  }
  RDMAD_RETURN_IF_ERROR(CheckOneSave(files));
  RDMAD_ASSIGN_OR_RETURN(const std::set<int> idle_ranks, CheckStoreRecords(folder, files));
  RDMAD_RETURN_IF_ERROR(CheckNumbering(files, idle_ranks));
  Selection all;
  for (const std::string& name : files) all[name];
  return all;
}

// PEFT pickles an adapter with safe_serialization=False, and transformers still applies it.
bool HasPickledAdapter(const fs::path& folder, const Selection& selection) {
  std::error_code ignored;
  return !IsAdapterFile(FileName::Parse(selection.begin()->first).stem) &&
         fs::exists(folder / kPickledAdapter, ignored);
}

}  // namespace

bool IsWholeModelFile(const fs::path& path) {
  const std::string name = path.filename();
  return name == kSingleFile || name == absl::StrCat(kPeftStem, kSafetensorsSuffix);
}

absl::StatusOr<Selection> ReadIndex(const fs::path& path) {
  RDMAD_ASSIGN_OR_RETURN(const Mapping mapping, MapFile(path));
  nlohmann::json index;
  try {
    index = nlohmann::json::parse(TextOf(mapping));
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

absl::StatusOr<ConfigFiles> FindConfigFiles(const fs::path& folder, const Selection& selection) {
  const std::string stem = FileName::Parse(selection.begin()->first).stem;
  if (stem == kPeftStem) return ReadConfigFiles(folder, /*adapter=*/true);
  if (IsAdapterFile(stem) || IsMistralCopy(stem)) return ConfigFiles();
  return ReadConfigFiles(folder, /*adapter=*/false);
}

absl::StatusOr<ModelFiles> FindModelFiles(const fs::path& folder) {
  RDMAD_ASSIGN_OR_RETURN(const FileNames files, ListNames(folder, kSafetensorsSuffix));
  RDMAD_ASSIGN_OR_RETURN(std::vector<NamedModel> named, ListNamedModels(folder, files));
  absl::StatusOr<Selection> selection = SelectFiles(folder, files, std::move(named));
  if (selection.ok() && HasPickledAdapter(folder, *selection)) {
    selection = TwoModels(selection->begin()->first, kPickledAdapter);
  }
  if (!selection.ok()) return WithContext(selection.status(), "folder " + Quote(folder.string()));
  ModelFiles found = {*std::move(selection)};
  for (const std::string& name : files) {
    if (!found.selection.contains(name)) found.unused.push_back(name);
  }
  return found;
}

}  // namespace rdmad::ctl
