#include "daemon/plan/layout.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"
#include "daemon/base/limits.h"
#include "daemon/plan/layout_text.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::plan {
namespace {

absl::Status CheckTensorName(const std::string& name) {
  if (name.size() <= kMaxTensorNameBytes) return absl::OkStatus();
  return InvalidArgument("tensor name %s has %d bytes; use at most %d", Quote(name), name.size(),
                         kMaxTensorNameBytes);
}

absl::StatusOr<Layout::Shard> ParseShard(const v1::Shard& entry) {
  Layout::Shard shard = {.box = ReadBox(entry.box()), .per_rank = entry.per_rank()};
  RDMAD_ASSIGN_OR_RETURN(shard.tensor,
                         TensorSpec::Parse(entry.tensor().name(), entry.tensor().dtype(),
                                           ToDims(entry.tensor().shape())));
  const TensorSpec& tensor = shard.tensor;
  RDMAD_RETURN_IF_ERROR(tensor.Blame(CheckBox(tensor.dtype, tensor.shape, shard.box)));
  return shard;
}

}  // namespace

absl::StatusOr<TensorSpec> TensorSpec::Parse(const std::string& name, const std::string& dtype,
                                             Dims shape) {
  RDMAD_RETURN_IF_ERROR(CheckTensorName(name));
  const std::optional<DType> parsed = ParseDType(dtype);
  if (!parsed) {
    return InvalidArgument(
        "tensor %s has the unknown dtype %s; use one of safetensors', such as BF16", Quote(name),
        Quote(dtype));
  }
  TensorSpec tensor = {name, *parsed, std::move(shape)};
  RDMAD_RETURN_IF_ERROR(tensor.Blame(CheckShape(tensor.dtype, tensor.shape)));
  return tensor;
}

std::string TensorSpec::DescribeType() const {
  return absl::StrCat(DTypeName(dtype), " ", FormatShape(shape));
}

absl::Status TensorSpec::Blame(const absl::Status& status) const {
  return status.ok() ? status : WithContext(status, "tensor " + Quote(name));
}

absl::Status AddAlias(Aliases& aliases, const std::string& name, const std::string& target) {
  RDMAD_RETURN_IF_ERROR(CheckTensorName(name));
  RDMAD_RETURN_IF_ERROR(CheckTensorName(target));
  const std::string& known = aliases.try_emplace(name, target).first->second;
  if (known == target) return absl::OkStatus();
  return InvalidArgument("alias %s stands for both %s and %s; give it one target on every rank",
                         Quote(name), Quote(known), Quote(target));
}

absl::Status CheckLayoutSize(size_t entries, uint64_t bytes) {
  if (entries <= kMaxShardsInLayout && bytes <= kMaxLayoutBytes) return absl::OkStatus();
  return InvalidArgument(
      "one rank may have at most %d shards, of %s in all, and as many aliases; split the model",
      kMaxShardsInLayout, FormatBytes(kMaxLayoutBytes));
}

absl::Status MalformedLayout() { return InvalidArgument("the layout is not a valid message"); }

absl::StatusOr<LayoutRef> Layout::Parse(const Document& document, const Workspace& workspace) {
  RDMAD_ASSIGN_OR_RETURN(const LayoutText text, LayoutText::Measure(document.bytes));
  RDMAD_ASSIGN_OR_RETURN(const auto room, workspace.Reserve(text.parsed_bytes, "the layout"));
  auto layout =
      std::make_shared<Layout>(Layout{.id = document.id, .memory_bytes = text.parsed_bytes});
  layout->shards.reserve(text.shards);
  uint64_t bytes = 0;
  v1::Layout message;
  for (const absl::string_view section : text.sections) {
    if (!message.ParseFromArray(section.data(), static_cast<int>(section.size()))) {
      return MalformedLayout();
    }
    layout->everything = layout->everything || message.everything();
    layout->skip_missing = layout->skip_missing || message.skip_missing();
    for (const v1::Shard& entry : message.shards()) {
      RDMAD_ASSIGN_OR_RETURN(Shard shard, ParseShard(entry));
      bytes += ByteCount(shard.tensor.dtype, shard.box);
      layout->shards.push_back(std::move(shard));
      RDMAD_RETURN_IF_ERROR(CheckLayoutSize(layout->shards.size(), bytes));
    }
    for (const v1::Alias& alias : message.aliases()) {
      RDMAD_RETURN_IF_ERROR(AddAlias(layout->aliases, alias.name(), alias.target()));
    }
  }
  return layout;
}

}  // namespace rdmad::plan
