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

// Staged shards, each dense, in a range of addresses of their own.
//
// A shard may lie in many pieces of several segments, so it is put together from pages. Each long
// run of it is mapped where it belongs, copy-on-write, so that writing to it changes nothing for
// anyone else (FROZEN). Only the seams, and runs that are short or out of step, are copied.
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
