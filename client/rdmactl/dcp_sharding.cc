#include "client/rdmactl/dcp_sharding.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "common/status.h"
#include "common/text.h"

namespace rdmad::ctl {
namespace {

using nlohmann::json;

std::optional<Dims> ReadDims(const json& entry, const char* field, size_t count) {
  const auto found = entry.find(field);
  const auto is_size = [](const json& item) {
    return item.is_number_unsigned() && item.get<uint64_t>() <= kMaxTensorElements;
  };
  if (found == entry.end() || !found->is_array() || found->size() != count ||
      !std::all_of(found->begin(), found->end(), is_size)) {
    return std::nullopt;
  }
  return ToDims(found->get<std::vector<int64_t>>());
}

}  // namespace

absl::StatusOr<std::map<std::string, Placement>> TakeDcpSharding(SafetensorsHeader& header) {
  std::map<std::string, Placement> placements;
  const auto text = header.metadata.extract(kDcpSharding);
  header.metadata.erase(kDcpVersion);
  if (text.empty()) return placements;
  const json sharding = json::parse(text.mapped(), nullptr, /*allow_exceptions=*/false);
  if (!sharding.is_object()) return InvalidArgument("its %s is not a JSON object", kDcpSharding);

  for (const StoredTensor& tensor : header.tensors) {
    const auto entry = sharding.find(tensor.name);
    const size_t dimensions = tensor.shape.size();
    const auto offset =
        entry == sharding.end() ? std::nullopt : ReadDims(*entry, kDcpOffsets, dimensions);
    if (!offset) {
      return InvalidArgument("its %s does not give tensor %s %d offsets", kDcpSharding,
                             Quote(tensor.name), dimensions);
    }
    placements[tensor.name] = {{*offset, ToDims(tensor.shape)},
                               ReadDims(*entry, kDcpGlobalShape, dimensions)};
  }
  return placements;
}

}  // namespace rdmad::ctl
