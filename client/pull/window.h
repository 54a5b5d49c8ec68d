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

// The implementation of Window. It copies staged shards to a GPU one group at a time, through three
// buffers (slots). The caller uses the current group in one slot while the next group is copied to
// another. The third keeps the previous group, because the caller's loop variable still refers to
// one of its tensors.
//
// A slot is never written while the caller refers to it. Such a slot is replaced with new memory.
class WindowReader {
 public:
  struct Spec {
    std::shared_ptr<const session::Loan> loan;
    StagedMemory memory;  // The memory that the copies read.
    Gpu* gpu = nullptr;
    uint64_t size_bytes = 0;

    // Their `data` are the copies' placeholder targets, in ascending order.
    std::vector<Shard> shards;

    std::function<void()> on_all_read;
  };

  // Allocates all the slots. More memory is needed later only if the caller keeps shards.
  static absl::StatusOr<std::unique_ptr<WindowReader>> Open(Spec spec,
                                                            const tensors::Copies& copies);

  absl::StatusOr<std::optional<StagedTensors>> Next();

 private:
  static constexpr size_t kSlots = 3;

  struct Group {
    size_t first_shard = 0;
    size_t end_shard = 0;
    uintptr_t address = 0;  // The placeholder address at which the group starts.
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

  // The copy of the next group. Last, because its destructor waits for the copy.
  std::future<absl::Status> filled_;
};

}  // namespace rdmad::pull
