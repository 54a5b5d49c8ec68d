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

// The progress of one fetch, for the readers that use this node as a relay and wait for its pieces.
struct Feed {
  static constexpr uint64_t kNobody = UINT64_MAX;

  // This node's ticket from the holder. Only readers with a higher ticket may wait for this fetch,
  // so waits cannot form a cycle.
  std::atomic<uint64_t> ticket = kNobody;

  // Until this time, in Unix nanoseconds, the fetch is itself waiting for another node.
  std::atomic<int64_t> held_up_until = 0;

  std::atomic<uint64_t> arrived_bytes = 0;
  std::atomic<bool> is_awaited = false;  // Some downstream reader has had to wait.

  uint64_t weight = 0;  // The weight of its streams' Shares. Set before the first stream starts.
};

// A piece, and its place in a copy of a version.
struct StagedPiece {
  enum class State : uint8_t {
    kMissing,
    kFilling,  // A read may be writing to it, so no other may start (PINNED).
    kArrived,  // It has passed its check, and never changes again.
  };

  // The same piece in a copy of another version. This does not stop that copy from being evicted.
  struct Base {
    std::weak_ptr<const PieceTable> table;
    uint64_t offset_bytes = 0;
    uint64_t checksum = 0;

    // The result's buffer is null if the copy has gone.
    memory::BufferRange Hold(uint64_t size_bytes) const;
  };

  const plan::Piece* piece = nullptr;
  uint64_t offset_bytes = 0;
  Feed* feed = nullptr;  // Null unless it comes from another node.
  std::atomic<State> state = State::kMissing;

  // Whoever fills the piece sets these first, and others read them once it has arrived.
  std::optional<uint64_t> checksum;     // The holder's checksum, if it came over a rail.
  std::optional<uint32_t> delta_bytes;  // Set if it was rebuilt from a delta.

  // Only for the actor that owns the copy, and for workers at its request.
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

// Which pieces a copy of a version has, and which are still to come. Engines mark pieces here as
// they arrive, and this node's PieceServer reads the marks, so no message is sent for each piece.
// Thread-safe once it is built.
class PieceTable {
 public:
  // `plan` keeps the pieces alive.
  PieceTable(ModelKey model, uint64_t version, std::shared_ptr<const void> plan,
             size_t most_pieces);

  // Only while the table is being built. Add returns null if the table already has the piece.
  StagedPiece* Add(const plan::Piece& piece, uint64_t offset_bytes);
  Feed& AddFeed() { return feeds_.emplace_back(); }

  const ModelKey& model() const { return model_; }
  uint64_t version() const { return version_; }
  std::span<const StagedPiece> pieces() const { return {pieces_.data(), by_id_.size()}; }

  // Null if the table does not have the piece, or has been withdrawn.
  const StagedPiece* Find(Fingerprint piece) const;

  // As Find, but also null unless the piece has arrived with its holder's checksum.
  const StagedPiece* FindChecked(Fingerprint piece) const;

  // Null before the copy has memory, and after Withdraw.
  memory::BufferRef buffer() const;
  void SetBuffer(memory::BufferRef buffer);

  // Stops giving out the pieces. For a copy that has failed, is being evicted, or is damaged.
  void Withdraw();
  bool withdrawn() const { return withdrawn_; }

 private:
  const ModelKey model_;
  const uint64_t version_;
  const std::shared_ptr<const void> plan_;
  std::vector<StagedPiece> pieces_;  // The entries in use come first.
  std::deque<Feed> feeds_;
  absl::flat_hash_map<Fingerprint, const StagedPiece*> by_id_;
  std::atomic<bool> withdrawn_ = false;

  mutable Mutex mutex_;
  memory::BufferRef buffer_ ABSL_GUARDED_BY(mutex_);
};

using PieceTableRef = std::shared_ptr<PieceTable>;

}  // namespace rdmad::engine
