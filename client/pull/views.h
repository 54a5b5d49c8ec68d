#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "client/pull/staged_memory.h"
#include "client/session/loan.h"
#include "client/tensors/local_shards.h"

namespace rdmad::pull {

// Dense views of staged shards, in an address range of their own.
//
// A shard may be scattered over several segments, so its view is assembled from pages. Each long
// contiguous run is mapped into place copy-on-write, so a write to a view is private (FROZEN). Only
// the partial pages at a run's ends, and runs that are short or misaligned, are copied.
class Views {
 public:
  static absl::StatusOr<std::shared_ptr<const Views>> Make(
      std::shared_ptr<const session::Loan> loan, const v1::InstallPlan& plan,
      const StagedMemory& memory, std::vector<tensors::LocalShard> shards);

  Views(std::shared_ptr<const session::Loan> loan, std::span<std::byte> range)
      : loan_(std::move(loan)), range_(range) {}
  Views(const Views&) = delete;
  Views& operator=(const Views&) = delete;
  ~Views();

  std::byte* data(size_t shard) const { return places_[shard]; }

 private:
  const std::shared_ptr<const session::Loan> loan_;
  const std::span<std::byte> range_;
  std::vector<std::byte*> places_;
};

}  // namespace rdmad::pull
