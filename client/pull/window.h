#pragma once

#include <array>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <vector>

#include "client/pull/staged_memory.h"
#include "client/session/loan.h"
#include "client/tensors/copies.h"
#include "rdmad/client.h"

namespace rdmad::pull {

// What is behind a Window: brings staged shards to a GPU one group at a time, through three slots.
// While the caller has a group in one slot, the next is copied to another, and the third is left
// for the last group, of which a loop still holds a tensor.
//
// A slot is never written while anything refers to it. If it is still wanted, it is replaced.
class WindowReader {
 public:
  struct Spec {
    std::shared_ptr<const session::Loan> loan;
    StagedMemory memory;  // What `copies` read.
    Gpu* gpu = nullptr;
    uint64_t size_bytes = 0;
    std::vector<Shard> shards;  // Their `data` ascends, and is where `copies` would write.
    std::function<void()> on_all_read;
  };

  // Takes all the memory that it will need, unless the caller keeps what it is given.
  static absl::StatusOr<std::unique_ptr<WindowReader>> Open(Spec spec,
                                                            const tensors::Copies& copies);

  absl::StatusOr<std::optional<StagedTensors>> Next();

 private:
  static constexpr size_t kSlots = 3;

  struct Group {
    size_t first_shard = 0;
    size_t end_shard = 0;
    uintptr_t address = 0;  // Where `copies` would write its start.
    uint64_t size_bytes = 0;
    tensors::Copies copies;
  };
  struct Slot {
    uint64_t size_bytes = 0;
    std::shared_ptr<std::byte> memory;
  };

  explicit WindowReader(Spec spec) : spec_(std::move(spec)) {}

  void FormGroups(const tensors::Copies& copies);
  absl::Status Allocate(Slot& slot) const;
  absl::Status StartFilling(size_t group);
  absl::StatusOr<std::optional<StagedTensors>> Advance();

  Spec spec_;
  std::vector<Group> groups_;
  std::array<Slot, kSlots> slots_;
  std::shared_ptr<void> own_stream_;
  size_t next_ = 0;
  absl::Status failure_;
  std::future<absl::Status> filled_;  // Of the next group. Last, since destroying it waits.
};

}  // namespace rdmad::pull
