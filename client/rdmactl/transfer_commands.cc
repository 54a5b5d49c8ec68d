#include <algorithm>
#include <cstring>
#include <filesystem>
#include <functional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/rdmactl/checkpoint.h"
#include "client/rdmactl/commands.h"
#include "client/rdmactl/output_file.h"
#include "client/rdmactl/output_folder.h"
#include "client/rdmactl/terminal.h"
#include "common/clock.h"
#include "common/status.h"
#include "common/text.h"
#include "kernels/fp8_layout.h"
#include "kernels/safetensors.h"

namespace rdmad::ctl {
namespace {

constexpr int kMaxPullTries = 5;

// This rank's share of a tensor, with no memory yet.
absl::StatusOr<Shard> ShareOf(Sharding& sharding, const std::string& name, DType dtype,
                              const std::vector<int64_t>& shape) {
  RDMAD_ASSIGN_OR_RETURN(const Box box, sharding.BoxOf(name, shape));
  RDMAD_RETURN_IF_ERROR(WithContext(CheckBox(dtype, shape, box), "tensor " + Quote(name)));
  return Shard{.name = name,
               .dtype = dtype,
               .shape = {box.extent.begin(), box.extent.end()},
               .global_shape = shape,
               .offset = {box.offset.begin(), box.offset.end()}};
}

// Adds the parts of `share` that each of the tensor's chunks holds.
absl::Status AddPieces(const Checkpoint::Tensor& tensor, Shard share, std::vector<Shard>& shards) {
  const Box wanted = {ToDims(share.offset), ToDims(share.shape)};
  if (wanted.Elements() == 0) shards.push_back(share);
  for (const auto& [held, data] : tensor.chunks) {
    const std::optional<Box> common = Intersect(held, wanted);
    if (!common) continue;
    RDMAD_RETURN_IF_ERROR(
        WithContext(CheckBox(tensor.dtype, tensor.shape, *common), "tensor " + Quote(tensor.name)));
    const Dims strides = DenseStrides(held.extent);
    int64_t first = 0;
    for (size_t d = 0; d < strides.size(); ++d)
      first += (common->offset[d] - held.offset[d]) * strides[d];
    share.shape.assign(common->extent.begin(), common->extent.end());
    share.offset.assign(common->offset.begin(), common->offset.end());
    share.strides.assign(strides.begin(), strides.end());
    share.data = data + (first * DTypeBits(share.dtype) / 8);
    shards.push_back(share);
  }
  return absl::OkStatus();
}

void WarnOfUnusedGlobs(const Sharding& sharding) {
  for (const std::string& glob : sharding.UnusedGlobs()) {
    Complain(absl::StrCat("warning: --split ", Quote(glob), " matches no tensor"));
  }
}

// Warns if an FP8 weight's share does not match its scales' share. Warns only once, because a
// model's layers are usually all cut alike.
void WarnOfCutBlocks(const std::vector<Shard>& shares) {
  std::map<std::string, const Shard*> by_name;
  for (const Shard& share : shares) by_name[share.name] = &share;
  const auto box_of = [](const Shard& share) {
    return Box{ToDims(share.offset), ToDims(share.shape)};
  };
  for (const Shard& weight : shares) {
    for (const absl::string_view suffix : kScaleSuffixes) {
      const auto scales = by_name.find(absl::StrCat(weight.name, suffix));
      if (!IsFp8Weight(weight.dtype) || scales == by_name.end() ||
          !AreBlockScales(weight.global_shape, scales->second->global_shape)) {
        continue;
      }
      const Box held = box_of(*scales->second);
      const absl::Status fit = CheckScalesFit(weight.global_shape, box_of(weight), {&held});
      if (fit.ok()) continue;
      return Complain(absl::StrCat("warning: tensor ", Quote(weight.name), ": ", fit.message(),
                                   ". To serve from this share, cut both at the same blocks"));
    }
  }
}

std::string Summarise(size_t tensors, uint64_t bytes, absl::Duration elapsed) {
  return absl::StrFormat("%s, %s in %s (%s)", FormatCount(tensors, "tensor"), FormatBytes(bytes),
                         FormatSeconds(elapsed), FormatRate(bytes, elapsed));
}

// Lists this rank's share of each tensor. Aliases get full copies: safetensors cannot share bytes.
absl::StatusOr<std::vector<Shard>> ListShares(const VersionContents& contents, Sharding sharding) {
  std::multimap<std::string, std::string> aliases_by_target;
  for (const auto& [alias, target] : contents.aliases) aliases_by_target.emplace(target, alias);
  std::vector<Shard> shards;
  for (const auto& [name, dtype, shape] : contents.tensors) {
    RDMAD_ASSIGN_OR_RETURN(shards.emplace_back(), ShareOf(sharding, name, dtype, shape));
    for (auto [alias, end] = aliases_by_target.equal_range(name); alias != end; ++alias) {
      RDMAD_ASSIGN_OR_RETURN(shards.emplace_back(), ShareOf(sharding, alias->second, dtype, shape));
    }
  }
  WarnOfUnusedGlobs(sharding);
  return shards;
}

// Makes the file that will hold `shards`, and points them into it.
absl::StatusOr<std::unique_ptr<OutputFile>> CreateFileFor(
    std::vector<Shard>& shards, const std::map<std::string, std::string>& metadata,
    const std::filesystem::path& path) {
  SafetensorsHeader header = {.metadata = metadata};
  for (const Shard& shard : shards)
    header.tensors.push_back({shard.name, shard.dtype, shard.shape});
  RDMAD_ASSIGN_OR_RETURN(const std::string start, LayOutSafetensors(header));
  uint64_t size_bytes = start.size();
  for (const StoredTensor& tensor : header.tensors) size_bytes += tensor.size_bytes;
  RDMAD_ASSIGN_OR_RETURN(std::unique_ptr<OutputFile> file, OutputFile::Create(path, size_bytes));
  std::memcpy(file->data(), start.data(), start.size());
  for (size_t i = 0; i < shards.size(); ++i)
    shards[i].data = file->data() + header.tensors[i].offset_bytes;
  return file;
}

Output DescribePull(const Arguments& arguments, const OutputFolder& folder,
                    const PullReport& report, size_t tensors) {
  const std::string file = folder.weights_path().string();
  Output output;
  output.json = {{"model", arguments.model},
                 {"version", report.version},
                 {"run", report.run},
                 {"file", file},
                 {"config_files", folder.config_paths()},
                 {"tensors", tensors},
                 {"bytes", report.bytes},
                 {"seconds", report.seconds},
                 {"wire_bytes", report.wire_bytes},
                 {"transfer_seconds", report.transfer_seconds},
                 {"install_seconds", report.install_seconds},
                 {"bytes_by_transport", report.bytes_by_transport},
                 {"passed_over", report.passed_over},
                 {"routes", Json::array()}};
  output.text = absl::StrFormat("Pulled version %d of %s to %s: %s.\n", report.version,
                                Quote(arguments.model), Printable(file),
                                Summarise(tensors, report.bytes, absl::Seconds(report.seconds)));
  for (const std::string& path : folder.config_paths()) {
    absl::StrAppend(&output.text, "Its configuration is in ", Printable(path), ".\n");
  }
  for (const uint64_t version : report.passed_over) {
    absl::StrAppendFormat(&output.text, "Version %d is newer, but was lost with its holder.\n",
                          version);
  }
  for (const auto& [node, transport, reason, fallback_cause] : report.routes) {
    output.json["routes"].push_back({{"node", node},
                                     {"transport", transport},
                                     {"reason", reason},
                                     {"fallback_cause", fallback_cause}});
    absl::StrAppendFormat(&output.text, "From node %s over %s: %s\n", Quote(node),
                          Printable(transport), Printable(reason));
  }
  return output;
}

absl::StatusOr<Output> PullOnce(Client& client, const Arguments& arguments, absl::Time deadline) {
  ProgressLine progress("pull");
  progress.Show("waiting for the version");
  const auto time_left = [deadline] {
    return std::max(deadline - MonotonicNow(), absl::Milliseconds(1));
  };
  RDMAD_ASSIGN_OR_RETURN(VersionContents contents,
                         client.Describe(arguments.model, {.version = arguments.version,
                                                           .timeout = time_left(),
                                                           .run = arguments.run,
                                                           .observer = true}));
  RDMAD_ASSIGN_OR_RETURN(std::vector<Shard> shards, ListShares(contents, arguments.sharding));
  WarnOfCutBlocks(shards);
  ConfigFiles configs = TakeConfigFiles(contents.metadata);
  // transformers 4 refuses a file whose metadata names no format.
  if (!configs.empty()) contents.metadata.try_emplace("format", "pt");
  const OutputFolder folder(arguments.path, arguments.sharding, std::move(configs));
  RDMAD_ASSIGN_OR_RETURN(const auto file,
                         CreateFileFor(shards, contents.metadata, folder.weights_path()));

  progress.Update(0, 0);
  RDMAD_ASSIGN_OR_RETURN(
      PullReport report,
      client.Pull(arguments.model, shards,
                  {.version = contents.version,
                   .timeout = time_left(),
                   .on_progress = std::bind_front(&ProgressLine::Update, &progress),
                   .run = contents.run,
                   .strict = false,  // So that scales are cut as --shard says.
                   .observer = true}));
  report.passed_over = contents.passed_over;
  progress.Show("writing to disk");
  RDMAD_ASSIGN_OR_RETURN(const std::vector<std::string> warnings, folder.Publish(*file));
  progress.Wipe();
  for (const std::string& warning : warnings) Complain("warning: " + warning);
  return DescribePull(arguments, folder, report, shards.size());
}

}  // namespace

absl::StatusOr<Output> Push(const Arguments& arguments) {
  RDMAD_ASSIGN_OR_RETURN(const Checkpoint checkpoint, Checkpoint::Open(arguments.path));
  // An empty version would push a real one out of those that are kept.
  if (checkpoint.tensors.empty()) {
    return InvalidArgument("%s holds no tensors; name a model's weights", Quote(arguments.path));
  }
  for (const std::string& name : checkpoint.unused_files) {
    Complain(absl::StrCat("note: leaving out ", Quote(name), ", which is not part of the model"));
  }
  Sharding sharding = arguments.sharding;
  std::vector<Shard> shards;
  uint64_t bytes = 0;
  for (const Checkpoint::Tensor& tensor : checkpoint.tensors) {
    RDMAD_ASSIGN_OR_RETURN(Shard share, ShareOf(sharding, tensor.name, tensor.dtype, tensor.shape));
    bytes += ByteCount(tensor.dtype, Box::Whole(share.shape));
    RDMAD_RETURN_IF_ERROR(AddPieces(tensor, std::move(share), shards));
  }
  WarnOfUnusedGlobs(sharding);

  RDMAD_ASSIGN_OR_RETURN(Client client, Client::Connect(arguments.connect));
  const absl::Time started = MonotonicNow();
  ProgressLine progress("push");
  RDMAD_ASSIGN_OR_RETURN(
      const PushHandle push,
      client.Push(arguments.model, shards,
                  {.version = arguments.version,
                   .rank = sharding.rank(),
                   .world_size = sharding.world_size(),
                   .run = arguments.run.value_or(""),
                   .keep = arguments.keep,
                   .metadata = checkpoint.metadata,
                   .timeout = arguments.timeout,
                   .on_progress = std::bind_front(&ProgressLine::Update, &progress),
                   .publication = true,
                   .force = arguments.force}));
  progress.Show(sharding.world_size() > 1 ? "waiting for the other ranks" : "committing");
  RDMAD_RETURN_IF_ERROR(push.WaitCommitted());
  const absl::Duration elapsed = MonotonicNow() - started;

  Output output;
  output.json = {{"model", arguments.model}, {"version", push.version()},
                 {"run", push.run()},        {"tensors", checkpoint.tensors.size()},
                 {"bytes", bytes},           {"seconds", absl::ToDoubleSeconds(elapsed)}};
  output.text =
      absl::StrFormat("Committed version %d of %s%s: %s.\n", push.version(), Quote(arguments.model),
                      push.run().empty() ? "" : ", run " + Quote(push.run()),
                      Summarise(checkpoint.tensors.size(), bytes, elapsed));
  return output;
}

absl::StatusOr<Output> Pull(const Arguments& arguments) {
  RDMAD_ASSIGN_OR_RETURN(Client client, Client::Connect(arguments.connect));
  const absl::Time deadline = MonotonicNow() + arguments.timeout;
  // The newest version may retire between the listing of its tensors and their pull.
  for (int tries = 1;; ++tries) {
    absl::StatusOr<Output> output = PullOnce(client, arguments, deadline);
    if (!absl::IsNotFound(output.status()) || arguments.version || tries == kMaxPullTries)
      return output;
  }
}

}  // namespace rdmad::ctl
