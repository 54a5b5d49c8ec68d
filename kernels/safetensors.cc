#include "kernels/safetensors.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/match.h"
#include "common/status.h"
#include "common/text.h"
#include "kernels/box.h"

namespace rdmad {
namespace {

using nlohmann::json;

constexpr uint64_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr const char* kMetadataKey = "__metadata__";

absl::StatusOr<std::vector<int64_t>> ReadNumbers(const json& entry, const char* field) {
  const auto found = entry.find(field);
  const auto is_size = [](const json& item) {
    return item.is_number_unsigned() && std::in_range<int64_t>(item.get<uint64_t>());
  };
  if (found == entry.end() || !found->is_array() ||
      !std::all_of(found->begin(), found->end(), is_size)) {
    return InvalidArgument(
        "its %s is missing, negative, overflowing or not a list of whole numbers", field);
  }
  return found->get<std::vector<int64_t>>();
}

// The result's offset is from the start of the data, not of the file.
absl::StatusOr<StoredTensor> ReadTensor(const std::string& name, const json& entry,
                                        uint64_t data_bytes) {
  const auto dtype_field = entry.find("dtype");
  if (dtype_field == entry.end() || !dtype_field->is_string())
    return InvalidArgument("it has no dtype");
  const auto& dtype_name = dtype_field->get_ref<const std::string&>();
  const std::optional<DType> dtype = ParseDType(dtype_name);
  if (!dtype) return InvalidArgument("its dtype %s is unknown", Quote(dtype_name));

  StoredTensor tensor = {.name = name, .dtype = *dtype};
  RDMAD_ASSIGN_OR_RETURN(tensor.shape, ReadNumbers(entry, "shape"));
  RDMAD_RETURN_IF_ERROR(CheckShape(tensor.dtype, tensor.shape));
  RDMAD_ASSIGN_OR_RETURN(const std::vector<int64_t> range, ReadNumbers(entry, "data_offsets"));
  if (range.size() != 2 || range[0] > range[1]) {
    return InvalidArgument("its data_offsets %s are not a start and an end", FormatShape(range));
  }
  tensor.offset_bytes = static_cast<uint64_t>(range[0]);
  tensor.size_bytes = ByteCount(tensor.dtype, Box::Whole(tensor.shape));
  if (std::cmp_not_equal(range[1] - range[0], tensor.size_bytes)) {
    return InvalidArgument("shape %s of %s takes %d bytes, but its data_offsets span %d",
                           FormatShape(tensor.shape), dtype_name, tensor.size_bytes,
                           range[1] - range[0]);
  }
  if (std::cmp_greater(range[1], data_bytes)) {
    return InvalidArgument(
        "it ends at byte %d of the data, but there are only %d: the file is truncated", range[1],
        data_bytes);
  }
  return tensor;
}

absl::Status ReadMetadata(const json& entry, std::map<std::string, std::string>& metadata) {
  if (entry.is_null()) return absl::OkStatus();
  if (!entry.is_object() ||
      !std::all_of(entry.begin(), entry.end(), std::mem_fn(&json::is_string))) {
    return InvalidArgument("its %s is not a map from strings to strings", kMetadataKey);
  }
  entry.get_to(metadata);
  return absl::OkStatus();
}

// Checks that the tensors cover the data exactly. A name that the header repeats shows as a gap.
absl::Status CheckCoverage(const std::vector<StoredTensor>& sorted, uint64_t data_bytes) {
  uint64_t end = 0;
  const StoredTensor* previous = nullptr;
  for (const StoredTensor& tensor : sorted) {
    if (tensor.size_bytes == 0) continue;
    if (tensor.offset_bytes < end) {
      return InvalidArgument("tensors %s and %s overlap", Quote(previous->name),
                             Quote(tensor.name));
    }
    if (tensor.offset_bytes > end) {
      return InvalidArgument(
          "there is a gap: bytes %d to %d of the data, before tensor %s, belong to no tensor", end,
          tensor.offset_bytes, Quote(tensor.name));
    }
    end += tensor.size_bytes;
    previous = &tensor;
  }
  if (end == data_bytes) return absl::OkStatus();
  return InvalidArgument("its last %d bytes belong to no tensor", data_bytes - end);
}

absl::StatusOr<absl::string_view> HeaderText(std::span<const std::byte> file) {
  const absl::string_view bytes(reinterpret_cast<const char*>(file.data()), file.size());
  if (absl::StartsWith(bytes, "version https://git-lfs")) {
    return InvalidArgument(
        "it is a Git LFS pointer and not the weights, which `git lfs pull` fetches");
  }
  if (absl::StartsWith(bytes, "PK\x03\x04")) {
    return InvalidArgument("it is a zip archive, as torch.save writes, and must be converted");
  }
  if (bytes.size() < kLengthBytes)
    return InvalidArgument("it is truncated, at only %d bytes", bytes.size());
  uint64_t length = 0;
  std::memcpy(&length, bytes.data(), kLengthBytes);
  if (length > kMaxHeaderBytes) {
    return InvalidArgument("its header claims %d bytes, and the format allows %d", length,
                           kMaxHeaderBytes);
  }
  if (length > bytes.size() - kLengthBytes) {
    return InvalidArgument("its header claims %d bytes, but only %d follow: the file is truncated",
                           length, bytes.size() - kLengthBytes);
  }
  return bytes.substr(kLengthBytes, length);
}

}  // namespace

absl::StatusOr<SafetensorsHeader> ParseSafetensors(std::span<const std::byte> file) {
  RDMAD_ASSIGN_OR_RETURN(const absl::string_view text, HeaderText(file));
  const json entries = json::parse(text.begin(), text.end(), nullptr, /*allow_exceptions=*/false);
  if (!entries.is_object()) return InvalidArgument("its header is not a JSON object in UTF-8");

  const uint64_t data_start = kLengthBytes + text.size();
  SafetensorsHeader header;
  for (const auto& [name, entry] : entries.get_ref<const json::object_t&>()) {
    if (name == kMetadataKey) {
      RDMAD_RETURN_IF_ERROR(ReadMetadata(entry, header.metadata));
      continue;
    }
    absl::StatusOr<StoredTensor> tensor = ReadTensor(name, entry, file.size() - data_start);
    if (!tensor.ok()) return WithContext(tensor.status(), "tensor " + Quote(name));
    header.tensors.push_back(*std::move(tensor));
  }
  std::ranges::stable_sort(header.tensors, {}, &StoredTensor::offset_bytes);
  RDMAD_RETURN_IF_ERROR(CheckCoverage(header.tensors, file.size() - data_start));
  for (StoredTensor& tensor : header.tensors) tensor.offset_bytes += data_start;
  return header;
}

absl::StatusOr<std::string> LayOutSafetensors(SafetensorsHeader& header) {
  // The format allows no padding, so the widest elements go first to keep all of them aligned.
  std::vector<StoredTensor*> order;
  order.reserve(header.tensors.size());
  for (StoredTensor& tensor : header.tensors) order.push_back(&tensor);
  std::ranges::stable_sort(order, std::greater(),
                           [](const StoredTensor* t) { return DTypeBits(t->dtype); });

  json entries = json::object();
  if (!header.metadata.empty()) entries[kMetadataKey] = header.metadata;
  uint64_t end = 0;
  for (StoredTensor* tensor : order) {
    if (tensor->name == kMetadataKey) {
      return InvalidArgument(
          "safetensors cannot hold a tensor named %s; push it under another name", kMetadataKey);
    }
    tensor->offset_bytes = end;
    tensor->size_bytes = ByteCount(tensor->dtype, Box::Whole(tensor->shape));
    end += tensor->size_bytes;
    entries[tensor->name] = {{"dtype", std::string(DTypeName(tensor->dtype))},
                             {"shape", tensor->shape},
                             {"data_offsets", {tensor->offset_bytes, end}}};
  }

  std::string text = entries.dump();
  text.resize(RoundUp(text.size(), kLengthBytes), ' ');
  const uint64_t length = text.size();
  if (length > kMaxHeaderBytes) {
    return InvalidArgument(
        "%d tensors need a larger header than safetensors allows; pull them with the client "
        "library",
        header.tensors.size());
  }
  for (StoredTensor& tensor : header.tensors) tensor.offset_bytes += kLengthBytes + length;
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

}  // namespace rdmad
