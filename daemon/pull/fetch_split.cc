#include "daemon/pull/fetch_split.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <tuple>
#include <utility>

namespace rdmad::pull {
namespace {

constexpr size_t kMostReaders = 64;  // So that a set of readers fits in one word.

// A share costs a stream from each of its holders. Below this size, that overhead takes longer than
// the transfer.
constexpr uint64_t kLeastShareBytes = 8 * kMiB;

void Deal(const std::vector<const plan::Piece*>& pieces, uint64_t readers, FetchSplit& split) {
  uint64_t total_bytes = 0;
  for (const plan::Piece* piece : pieces) total_bytes += piece->size_bytes;
  const uint64_t share_bytes = CeilDiv(total_bytes, std::popcount(readers));
  if (share_bytes < kLeastShareBytes) return;
  for (uint64_t dealt = 0, end = share_bytes; const plan::Piece* piece : pieces) {
    if (dealt >= end) {
      readers &= readers - 1;
      end += share_bytes;
    }
    split.owners[piece->id] = std::countr_zero(readers);
    dealt += piece->size_bytes;
  }
}

auto Identify(const GpuReader& reader) {
  return std::tie(reader.gpu, reader.session, reader.signature);
}

}  // namespace

std::shared_ptr<const FetchSplit> FetchSplit::Among(std::vector<GpuReader> readers) {
  auto split = std::make_shared<FetchSplit>(FetchSplit{std::move(readers)});
  absl::flat_hash_map<Fingerprint, uint64_t> wanted_by;
  for (size_t i = 0; i < split->readers.size(); ++i) {
    for (const plan::Piece& piece : split->readers[i].plan->pieces) {
      wanted_by[piece.id] |= uint64_t{1} << i;
    }
  }

  // Pieces are in order of rank, so contiguous shares have the fewest holders each.
  std::map<uint64_t, std::vector<const plan::Piece*>> by_readers;
  for (const GpuReader& reader : split->readers) {
    for (const plan::Piece& piece : reader.plan->pieces) {
      const uint64_t set = std::exchange(wanted_by.at(piece.id), 0);
      if (std::popcount(set) > 1) by_readers[set].push_back(&piece);
    }
  }
  for (const auto& [set, pieces] : by_readers) Deal(pieces, set, *split);
  return split;
}

void GpuReaders::Add(const ModelKey& model, GpuReader reader) {
  auto& [by_gpu, newest_sequence, split] = models_[model];
  if (reader.sequence > newest_sequence) {
    // Forget readers that missed a whole step, since they may never be back.
    std::erase_if(by_gpu, [last = std::exchange(newest_sequence, reader.sequence)](
                              const auto& entry) { return entry.second.sequence < last; });
  }
  const std::string gpu = reader.gpu;
  by_gpu.insert_or_assign(gpu, std::move(reader));
}

void GpuReaders::OnSessionClosed(SessionId session) {
  for (Model& model : std::views::values(models_)) {
    std::erase_if(model.by_gpu, [&](const auto& entry) { return entry.second.session == session; });
  }
  std::erase_if(models_, [](const auto& entry) { return entry.second.by_gpu.empty(); });
}

std::vector<GpuReader> GpuReaders::List(const ModelKey& model) const {
  const auto found = models_.find(model);
  if (found == models_.end()) return {};
  std::vector<GpuReader> readers;
  std::ranges::copy(std::views::values(found->second.by_gpu), std::back_inserter(readers));
  const auto place = [](const GpuReader& reader) {
    return std::tie(reader.port, reader.signature);
  };
  std::ranges::stable_sort(readers, {}, place);
  readers.erase(std::ranges::unique(readers, {}, place).begin(), readers.end());
  if (readers.front().port == readers.back().port || readers.size() > kMostReaders) return {};
  return readers;
}

std::shared_ptr<const FetchSplit> GpuReaders::FindSplit(const ModelKey& model) const {
  const auto found = models_.find(model);
  if (found == models_.end() || found->second.split == nullptr) return nullptr;
  const bool is_current =
      std::ranges::equal(found->second.split->readers, List(model), {}, Identify, Identify);
  return is_current ? found->second.split : nullptr;
}

void GpuReaders::KeepSplit(const ModelKey& model, std::shared_ptr<const FetchSplit> split) {
  if (const auto found = models_.find(model); found != models_.end()) {
    found->second.split = std::move(split);
  }
}

}  // namespace rdmad::pull
