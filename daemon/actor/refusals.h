#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace rdmad::inline actor {

// The queues that can be full. docs/limits.md gives their sizes.
enum class Queue : uint8_t { kClientCalls, kPeerCalls, kWorkers, kDocuments };
inline constexpr auto kQueueNames =
    std::to_array({"client_calls", "peer_calls", "workers", "documents"});

// Counts how often each queue has refused work. This is not an actor, because a flood of refusals
// would fill that actor's mailbox too. Thread-safe.
class Refusals {
 public:
  void Count(Queue queue) { ++counts_.at(static_cast<size_t>(queue)); }
  uint64_t Of(Queue queue) const { return counts_.at(static_cast<size_t>(queue)); }

 private:
  std::array<std::atomic<uint64_t>, kQueueNames.size()> counts_ = {};
};

}  // namespace rdmad::inline actor
