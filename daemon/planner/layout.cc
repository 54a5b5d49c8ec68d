#include "daemon/planner/layout.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"
#include "daemon/limits.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad {
namespace {

absl::Status CheckTensorName(const std::string& name) {
  if (name.size() <= kMaxTensorNameBytes) return absl::OkStatus();
  return InvalidArgument("tensor name %s has %d bytes; use at most %d", Quote(name), name.size(),
                         kMaxTensorNameBytes);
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
  const std::string& known = aliases.try_emplace(name, target).first->second;
  if (known == target) return absl::OkStatus();
  return InvalidArgument("alias %s stands for both %s and %s; give it one target on every rank",
                         Quote(name), Quote(known), Quote(target));
}

absl::Status CheckLayoutSize(size_t shards, uint64_t bytes) {
  if (shards <= kMaxShardsInLayout && bytes <= kMaxLayoutBytes) return absl::OkStatus();
  return InvalidArgument("one rank may have at most %d shards and %s; split the model",
                         kMaxShardsInLayout, FormatBytes(kMaxLayoutBytes));
}

absl::StatusOr<LayoutRef> Layout::Parse(const Document& document) {
  google::protobuf::Arena arena;
  v1::Layout& message = *google::protobuf::Arena::CreateMessage<v1::Layout>(&arena);
  if (!message.ParseFromString(document.bytes)) {
    return InvalidArgument("the layout is not a valid rdmad.v1.Layout message");
  }
  auto layout = std::make_shared<Layout>(Layout{.id = document.id,
                                                .everything = message.everything(),
                                                .skip_missing = message.skip_missing(),
                                                .any_scale_cuts = message.any_scale_cuts()});
  RDMAD_RETURN_IF_ERROR(CheckLayoutSize(message.shards().size(), 0));
  layout->shards.reserve(message.shards().size());
  uint64_t bytes = 0;
  for (const v1::Shard& entry : message.shards()) {
    Shard shard = {.box = ReadBox(entry.box()), .per_rank = entry.per_rank()};
    RDMAD_ASSIGN_OR_RETURN(shard.tensor,
                           TensorSpec::Parse(entry.tensor().name(), entry.tensor().dtype(),
                                             ToDims(entry.tensor().shape())));
    const TensorSpec& tensor = shard.tensor;
    RDMAD_RETURN_IF_ERROR(tensor.Blame(CheckBox(tensor.dtype, tensor.shape, shard.box)));
    bytes += ByteCount(tensor.dtype, shard.box);
    layout->shards.push_back(std::move(shard));
    RDMAD_RETURN_IF_ERROR(CheckLayoutSize(layout->shards.size(), bytes));
  }
  for (const v1::Alias& alias : message.aliases()) {
    RDMAD_RETURN_IF_ERROR(AddAlias(layout->aliases, alias.name(), alias.target()));
  }
  return layout;
}

}  // namespace rdmad
