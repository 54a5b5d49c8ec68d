#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/time/time.h"
#include "common/mutex.h"
#include "daemon/base/model_key.h"
#include "daemon/memory/buffer.h"
#include "daemon/plan/piece.h"
#include "transports/segment.h"

namespace rdmad::engine {

class PieceTable;

// How the fetch of some pieces is going, for the readers behind this node that wait for them.
struct Feed {
  static constexpr uint64_t kNobody = UINT64_MAX;

  // Readers with a higher ticket from the same holder may wait. Tickets only fall along a chain of
  // waits, so it has no cycle.
  std::atomic<uint64_t> ticket = kNobody;

  // Until then, in Unix nanoseconds, the fetch is itself waiting for another node.
  std::atomic<int64_t> held_up_until = 0;

  std::atomic<uint64_t> arrived_bytes = 0;
  std::atomic<bool> is_awaited = false;  // Some reader has had to wait for it.

  uint64_t weight = 0;  // Of its streams' Share. It is set before the first.
};

// A piece, and its place in a copy of a version.
struct StagedPiece {
  enum class State : uint8_t {
    kMissing,
    kFilling,  // Something may write to it, so nothing else may begin to (PINNED).
    kArrived,  // It has passed its check, and never changes again.
  };

  // The same piece in a copy of another version. It does not keep that from being evicted.
  struct Base {
    std::weak_ptr<const PieceTable> table;
    uint64_t offset_bytes = 0;
    uint64_t checksum = 0;

    // It has no buffer if the copy has gone.
    memory::BufferRange Hold(uint64_t size_bytes) const;
  };

  const plan::Piece* piece = nullptr;
  uint64_t offset_bytes = 0;
  Feed* feed = nullptr;  // Null unless it comes from another node.
  std::atomic<State> state = State::kMissing;

  // Whoever fills the piece sets these first, and others read them once it has arrived.
  std::optional<uint64_t> checksum;     // Its holder's, if it came over a rail.
  std::optional<uint32_t> delta_bytes;  // If it was rebuilt from that.

  // These two are for the actor that owns the copy, and for workers at its request.
  std::optional<Base> base;
  std::string transport;

  bool arrived() const { return state == State::kArrived; }
  bool checked() const { return arrived() && checksum.has_value(); }
  uint64_t wire_bytes() const { return delta_bytes ? *delta_bytes : piece->size_bytes; }
  Slice In(SegmentRef segment) const {
    return {std::move(segment), offset_bytes, piece->size_bytes};
  }
  Slice In(const memory::Extents& extents) const {
    return extents.Find(offset_bytes, piece->size_bytes);
  }
};

// What a copy of a version has, and has yet to get. Engines mark pieces here as they arrive, and
// the node's server sees that, so no message is sent for a piece. Thread-safe once it is built.
class PieceTable {
 public:
  // `plan` keeps the pieces alive.
  PieceTable(ModelKey model, uint64_t version, std::shared_ptr<const void> plan,
             size_t most_pieces);

  // For building it. Add returns null if it has that piece already.
  StagedPiece* Add(const plan::Piece& piece, uint64_t offset_bytes);
  Feed& AddFeed() { return feeds_.emplace_back(); }

  const ModelKey& model() const { return model_; }
  uint64_t version() const { return version_; }
  std::span<const StagedPiece> pieces() const { return {pieces_.data(), by_id_.size()}; }

  // Null if the piece is not among these, or if this is withdrawn.
  const StagedPiece* Find(Fingerprint piece) const;

  // Null unless it has also arrived, with its holder's checksum.
  const StagedPiece* FindChecked(Fingerprint piece) const;

  // Null before there is memory for it, and once it is withdrawn.
  memory::BufferRef buffer() const;
  void SetBuffer(memory::BufferRef buffer);

  // For a copy that has failed, is going, or has been found damaged. Nobody new is given its
  // pieces.
  void Withdraw();
  bool withdrawn() const { return withdrawn_; }

 private:
  const ModelKey model_;
  const uint64_t version_;
  const std::shared_ptr<const void> plan_;
  std::vector<StagedPiece> pieces_;  // Those in use come first.
  std::deque<Feed> feeds_;
  absl::flat_hash_map<Fingerprint, const StagedPiece*> by_id_;
  std::atomic<bool> withdrawn_ = false;

  mutable Mutex mutex_;
  memory::BufferRef buffer_ ABSL_GUARDED_BY(mutex_);
};

using PieceTableRef = std::shared_ptr<PieceTable>;

}  // namespace rdmad::engine
