#include "daemon/archive/part_writer.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <optional>
#include <vector>

#include "common/status.h"
#include "kernels/safetensors.h"

namespace rdmad::archive {
namespace {

// Small enough to still be in the CPU cache when it is written, after being hashed.
constexpr uint64_t kChunkBytes = 8 * kBlockBytes;

struct Item {
  const std::string* name;
  const plan::TensorSpec* tensor;
  Box box;
  std::optional<uint32_t> shard;  // Nothing for a tensor with no elements.
  bool is_alias = false;
};

using FileItems = std::vector<Item>;

// A file holds each name once, so a rank with several boxes of one tensor has several files.
std::vector<FileItems> PlanFiles(const plan::Manifest& manifest, int rank) {
  std::multimap<absl::string_view, const std::string*> aliases;
  for (const auto& [name, target] : manifest.aliases()) aliases.emplace(target, &name);
  std::map<const plan::Tiling*, std::vector<const plan::Tile*>> owned_tiles;
  std::vector<FileItems> files;
  const auto add = [&](size_t file, Item item) {
    files.resize(std::max(files.size(), file + 1));
    files[file].push_back(item);
    item.is_alias = true;  // DCP has no way to share bytes between names.
    for (auto [alias, end] = aliases.equal_range(item.tensor->name); alias != end; ++alias) {
      item.name = alias->second;
      files[file].push_back(item);
    }
  };
  for (const plan::Manifest::Tensor& tensor : manifest.tensors()) {
    const plan::TensorSpec& spec = *tensor.spec;
    if (tensor.tiling->empty() && rank == 0) add(0, {&spec.name, &spec, Box::Whole(spec.shape)});
    const auto [owned, is_new] = owned_tiles.try_emplace(tensor.tiling);
    for (size_t i = 0; is_new && i < tensor.tiling->size(); ++i) {
      const plan::Tile& tile = (*tensor.tiling)[i];
      if (tile.sources.front().rank == rank) owned->second.push_back(&tile);
    }
    for (size_t file = 0; const plan::Tile* tile : owned->second) {
      add(file++, {&spec.name, &spec, tile->box, tensor.ShardOf(tile->sources.front())});
    }
  }
  return files;
}

SafetensorsHeader DescribeFile(const FileItems& items) {
  SafetensorsHeader header;
  nlohmann::json sharding = nlohmann::json::object();
  for (const Item& item : items) {
    const Dims& extent = item.box.extent;
    header.tensors.push_back({*item.name, item.tensor->dtype, {extent.begin(), extent.end()}});
    // DCP infers a tensor's shape from the shards that it finds, and so would not notice a lost
    // shard. Recording the global shape lets a reader notice.
    sharding[*item.name] = {{kDcpOffsets, item.box.offset}, {kDcpGlobalShape, item.tensor->shape}};
  }
  header.metadata = {{"format", "pt"}, {kDcpVersion, "1.0"}, {kDcpSharding, sharding.dump()}};
  return header;
}

absl::Status AppendShard(disk::File& file, ReadSnapshot read, uint32_t shard, uint64_t size_bytes,
                         wire::StoredPart::Shard* entry) {
  for (uint64_t start = 0; start < size_bytes; start += kChunkBytes) {
    RDMAD_ASSIGN_OR_RETURN(const auto chunk,
                           read(shard, start, std::min(kChunkBytes, size_bytes - start)));
    for (uint64_t at = 0; entry != nullptr && at < chunk.size(); at += kBlockBytes) {
      entry->add_checksums(Checksum(chunk.subspan(at, std::min(kBlockBytes, chunk.size() - at))));
    }
    RDMAD_RETURN_IF_ERROR(file.Append(chunk));
  }
  return absl::OkStatus();
}

// Writes the last file that `record` lists.
absl::Status WriteFile(const disk::Path& folder, const FileItems& items, ReadSnapshot read,
                       wire::StoredPart& record) {
  SafetensorsHeader header = DescribeFile(items);
  RDMAD_ASSIGN_OR_RETURN(const std::string start, LayOutSafetensors(header));
  RDMAD_ASSIGN_OR_RETURN(disk::File file, disk::File::Create(folder / *record.files().rbegin()));
  RDMAD_RETURN_IF_ERROR(file.Append(std::as_bytes(std::span(start))));

  std::vector<size_t> order(items.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](size_t i) { return header.tensors[i].offset_bytes; });
  for (const size_t i : order) {
    if (!items[i].shard) continue;
    wire::StoredPart::Shard* entry = items[i].is_alias ? nullptr : record.add_shards();
    if (entry != nullptr) {
      entry->set_shard(*items[i].shard);
      entry->set_file(static_cast<uint32_t>(record.files_size() - 1));
      entry->set_offset(header.tensors[i].offset_bytes);
    }
    RDMAD_RETURN_IF_ERROR(
        AppendShard(file, read, *items[i].shard, header.tensors[i].size_bytes, entry));
  }
  return file.Sync();
}

}  // namespace

absl::Status WritePart(const disk::Path& folder, const plan::Manifest& manifest,
                       const plan::PartIndex& index, uint64_t part_id, ReadSnapshot read) {
  const std::vector<FileItems> files = PlanFiles(manifest, index.rank);
  wire::StoredPart record;
  record.set_id(part_id);
  absl::Status result = disk::MakeFolders(folder);
  for (size_t i = 0; result.ok() && i < files.size(); ++i) {
    record.add_files(ShardFileName(index.rank, i, files.size()));
    result = WriteFile(folder, files[i], read, record);
  }
  if (result.ok()) result = WritePartRecord(folder, index.rank, record);
  for (const std::string& name : record.files()) {
    std::error_code ignored;
    if (!result.ok()) std::filesystem::remove(folder / name, ignored);
  }
  return result;
}

}  // namespace rdmad::archive
