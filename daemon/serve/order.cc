#include "daemon/serve/order.h"

#include <algorithm>
#include <set>
#include <utility>

#include "common/status.h"
#include "daemon/engine/tuning.h"
#include "kernels/delta.h"

namespace rdmad::serve {
namespace {

// If this many pieces, sampled evenly over a stream, are all too changed for a delta, no delta is
// tried.
constexpr size_t kPiecesSampled = 32;

void FindInPart(const parts::Part& part, Order& order) {
  order.piece = part.demand->Find(order.id);
  if (part.arrangement != nullptr) {
    if (const std::optional<size_t> block = part.arrangement->Find(order.id)) {
      const auto [piece, offset_bytes] = part.arrangement->blocks()[*block];
      order.piece = {part.arrangement, piece};
      order.offset_bytes = offset_bytes;
      if (!part.block_checksums.empty()) order.checksum = part.block_checksums[*block];
    }
  } else if (order.piece != nullptr) {
    order.offset_bytes = LocatePiece(*part.index, order.piece->cuts).value().offset_bytes;
  }
  if (order.piece != nullptr) order.size_bytes = order.piece->size_bytes;
}

// Prefers a copy that has the piece to one that is fetching it.
bool FindInCopies(const std::vector<Origin>& origins, uint64_t ticket, Order& order) {
  for (uint32_t i = 0; i < origins.size() && !order.checksum; ++i) {
    const engine::StagedPiece* staged = origins[i].copy->Find(order.id);
    if (staged == nullptr) continue;
    const bool is_coming = IsOnItsWay(*staged, ticket);
    if (staged->arrived()) order.checksum = staged->checksum;
    if (!is_coming && !order.checksum) continue;
    order.origin = i;
    order.copy = staged;
    order.size_bytes = staged->piece->size_bytes;
    order.offset_bytes = staged->offset_bytes;
  }
  return order.copy != nullptr;
}

void FindBaseCopy(const std::vector<engine::PieceTableRef>& base_copies, Order& order) {
  for (const engine::PieceTableRef& table : base_copies) {
    const engine::StagedPiece* same = table->FindChecked(order.id);
    if (same != nullptr && same->checksum == order.base_checksum &&
        same->piece->size_bytes == order.size_bytes) {
      order.base_copy = {table, same->offset_bytes};
    }
  }
}

// Samples the changed pieces. When every byte is new, this sample is all that deltas cost, and the
// pieces are then offered at once.
bool HasChangedThroughout(const Orders& all) {
  std::vector<const Order*> changed;
  for (const Order& order : all.orders) {
    if (!HasBase(all.origins[order.origin], order)) continue;
    if (!order.checksum) return false;
    changed.push_back(&order);
  }
  const size_t samples = std::min(changed.size(), kPiecesSampled);
  for (size_t i = 0; i < samples; ++i) {
    const Order& order = *changed[i * changed.size() / samples];
    const Origin& origin = all.origins[order.origin];
    const memory::BufferRange before = FindBase(origin, order);
    const memory::BufferRange after = {origin.buffer(), order.offset_bytes.value(),
                                       order.size_bytes};
    const auto at_home = [](const memory::BufferRange& range) -> std::span<const std::byte> {
      const auto& [buffer, offset_bytes, size_bytes] = range;
      if (buffer == nullptr || !buffer->IsAtHome(offset_bytes, size_bytes)) return {};
      return Slice{buffer->home(), offset_bytes, size_bytes}.bytes();
    };
    if (at_home(before).empty() || at_home(after).empty() ||
        !IsPlainlyTooDense(at_home(before), at_home(after),
                           order.size_bytes * all.most_delta_percent / 100)) {
      return false;
    }
  }
  return samples > 0;
}

}  // namespace

absl::Status CheckOpen(const wire::Read::Open& open) {
  const int pieces = open.piece_ids_size() / 2;
  const bool asks_holder = !open.parts().empty();
  const auto is_part = [&](uint32_t i) { return std::cmp_less(i, open.parts_size()); };
  if (pieces == 0 || open.piece_ids_size() % 2 != 0 ||
      std::cmp_greater(pieces, engine::kMaxPiecesInStream)) {
    return InvalidArgument("a stream is not of 1 to %d pieces", engine::kMaxPiecesInStream);
  }
  if (open.ends().empty() || std::cmp_greater(open.ends_size(), engine::kMaxRails)) {
    return InvalidArgument("a stream is not over 1 to %d ports", engine::kMaxRails);
  }
  if (std::cmp_not_equal(std::set(open.parts().begin(), open.parts().end()).size(),
                         open.parts_size())) {
    return InvalidArgument("a stream names a part twice");
  }
  if (open.piece_parts_size() != (asks_holder ? pieces : 0) ||
      !std::ranges::all_of(open.piece_parts(), is_part)) {
    return InvalidArgument("a piece names no leased part");
  }
  if ((!open.base_checksums().empty() && open.base_checksums_size() != pieces) ||
      (!open.base_parts().empty() && open.base_parts_size() != open.parts_size())) {
    return InvalidArgument("a stream has bases for only some of its pieces");
  }
  return absl::OkStatus();
}

Orders ListOrders(const wire::Read::Open& open, std::vector<Origin> origins,
                  const std::vector<engine::PieceTableRef>& base_copies) {
  Orders all = {
      .origins = std::move(origins),
      .most_delta_percent = std::min(open.most_delta_percent(), engine::kMostDeltaPercent)};
  all.orders.reserve(open.piece_ids().size() / 2);
  for (int i = 0; i < open.piece_ids_size() / 2; ++i) {
    Order order = {.index = static_cast<uint32_t>(i),
                   .id = absl::MakeUint128(open.piece_ids(2 * i), open.piece_ids((2 * i) + 1))};
    if (!open.base_checksums().empty() && open.base_checksums(i) != 0) {
      order.base_checksum = open.base_checksums(i);
    }
    if (!open.parts().empty()) {
      order.origin = open.piece_parts(i);
      FindInPart(*all.origins[order.origin].part, order);
    } else if (FindInCopies(all.origins, open.ticket(), order)) {
      FindBaseCopy(base_copies, order);
    } else {
      all.declined.push_back(order.index);
      continue;
    }
    all.orders.push_back(std::move(order));
  }
  if (all.most_delta_percent > 0 && HasChangedThroughout(all)) all.most_delta_percent = 0;
  return all;
}

absl::Status Describe(const std::vector<Origin>& origins,
                      const std::vector<wire::Piece>& descriptions, std::vector<Order>& orders) {
  std::map<uint32_t, std::vector<plan::Piece>> by_origin;
  for (size_t i = 0; i < orders.size(); ++i) {
    Order& order = orders[i];
    const parts::Part& part = *origins[order.origin].part;
    plan::Piece piece = {.id = order.id,
                         .rank = static_cast<int>(descriptions[i].rank()),
                         .cuts = plan::Cuts::Read(descriptions[i])};
    RDMAD_ASSIGN_OR_RETURN(const plan::PieceLocation location,
                           LocatePiece(*part.index, piece.cuts));
    if (IdOf(piece) != order.id) return InvalidArgument("a piece is not the one that its ID names");
    order.size_bytes = piece.size_bytes = location.size_bytes;
    if (part.arrangement == nullptr) order.offset_bytes = location.offset_bytes;
    order.piece = std::make_shared<const plan::Piece>(piece);
    by_origin[order.origin].push_back(std::move(piece));
  }
  for (auto& [origin, pieces] : by_origin) origins[origin].part->demand->Add(std::move(pieces));
  return absl::OkStatus();
}

bool IsOnItsWay(const engine::StagedPiece& piece, uint64_t ticket) {
  return piece.feed != nullptr && piece.feed->ticket < ticket;
}

bool HasBase(const Origin& origin, const Order& order) {
  return order.base_checksum && !order.is_unchanged() &&
         (order.base_copy || !origin.base_part.expired());
}

memory::BufferRange FindBase(const Origin& origin, const Order& order) {
  if (order.base_copy) return order.base_copy->Hold(order.size_bytes);
  const parts::PartRef part = origin.base_part.lock();
  if (part == nullptr) return {};
  parts::Range base;
  if (part->arrangement != nullptr) {
    if (const auto block = part->arrangement->Find(order.id)) base = BlockOf(*part, *block);
  } else if (const auto at = LocatePiece(*part->index, order.piece->cuts);
             at.ok() && at->offset_bytes) {
    base = {*at->offset_bytes, at->size_bytes};
  }
  // A piece's ID covers only its cuts. Under another layout, the same cuts may be of other tensors.
  if (base.size_bytes != order.size_bytes) return {};
  return {part->buffer, base.offset_bytes, base.size_bytes};
}

}  // namespace rdmad::serve
