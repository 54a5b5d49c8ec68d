#include "daemon/engine/piece_table.h"

#include <utility>

namespace rdmad::engine {

memory::BufferRange StagedPiece::Base::Hold(uint64_t size_bytes) const {
  const std::shared_ptr<const PieceTable> held = table.lock();
  return {held == nullptr ? nullptr : held->buffer(), offset_bytes, size_bytes};
}

PieceTable::PieceTable(ModelKey model, uint64_t version, std::shared_ptr<const void> plan,
                       size_t most_pieces)
    : model_(std::move(model)), version_(version), plan_(std::move(plan)), pieces_(most_pieces) {
  by_id_.reserve(most_pieces);
}

StagedPiece* PieceTable::Add(const plan::Piece& piece, uint64_t offset_bytes) {
  const auto [entry, is_new] = by_id_.try_emplace(piece.id);
  if (!is_new) return nullptr;
  StagedPiece& staged = pieces_.at(by_id_.size() - 1);
  staged.piece = &piece;
  staged.offset_bytes = offset_bytes;
  entry->second = &staged;
  return &staged;
}

const StagedPiece* PieceTable::Find(Fingerprint piece) const {
  const auto found = by_id_.find(piece);
  return found == by_id_.end() || withdrawn_ ? nullptr : found->second;
}

const StagedPiece* PieceTable::FindChecked(Fingerprint piece) const {
  const StagedPiece* found = Find(piece);
  return found != nullptr && found->checked() ? found : nullptr;
}

memory::BufferRef PieceTable::buffer() const {
  const MutexLock lock(mutex_);
  return buffer_;
}

void PieceTable::SetBuffer(memory::BufferRef buffer) {
  const MutexLock lock(mutex_);
  buffer_.swap(buffer);
}

void PieceTable::Withdraw() {
  withdrawn_ = true;
  SetBuffer(nullptr);
}

}  // namespace rdmad::engine
