#include "daemon/plan/cuts.h"

#include <utility>

namespace rdmad::plan {

Cuts::Cuts(const std::vector<Cut>& cuts) {
  for (const Cut& cut : cuts) push_back(cut);
}

Cuts Cuts::Read(const wire::Piece& message) {
  size_t count = 0;
  for (const wire::Piece::Cut& cut : message.cuts()) count += 1 + cut.more_shards().size();
  const auto shards = std::make_shared<std::vector<uint32_t>>();
  shards->reserve(count);  // The series point into it, so it must never reallocate.
  Cuts cuts;
  cuts.series_.reserve(message.cuts().size());
  for (const wire::Piece::Cut& cut : message.cuts()) {
    shards->push_back(cut.shard());
    shards->insert(shards->end(), cut.more_shards().begin(), cut.more_shards().end());
    cuts.Add({ReadBox(cut), std::span(*shards).subspan(cuts.size()), shards});
  }
  return cuts;
}

void Cuts::Write(wire::Piece& message) const {
  for (const Series& series : series_) {
    wire::Piece::Cut& cut = *message.add_cuts();
    cut.set_shard(series.shards.front());
    cut.mutable_more_shards()->Add(series.shards.begin() + 1, series.shards.end());
    WriteBox(series.box, cut);
  }
}

void Cuts::Add(Series series) {
  size_ += series.shards.size();
  series_.push_back(std::move(series));
}

void Cuts::push_back(const Cut& cut) {
  const ShardList shards = std::make_shared<std::vector<uint32_t>>(1, cut.shard);
  Add({cut.box, *shards, shards});
}

}  // namespace rdmad::plan
