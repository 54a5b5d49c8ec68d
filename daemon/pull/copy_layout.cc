#include "daemon/pull/copy_layout.h"

#include <algorithm>
#include <optional>

#include "daemon/plan/piece_list.h"

namespace rdmad::pull {
namespace {

constexpr uint64_t kPieceAlignmentBytes = 64;

// A large piece gets the same offset within a page as it will have in its tensor, so that a client
// can map a tensor's pieces side by side instead of copying them.
uint64_t Place(const plan::Piece& piece, uint64_t free_offset, bool on_gpu) {
  if (!piece.wanted_offset_bytes || on_gpu) return RoundUp(free_offset, kPieceAlignmentBytes);
  return free_offset + ((*piece.wanted_offset_bytes - free_offset) % kPageBytes);
}

// If no table has it, the result has no piece.
CopyLayout::Location Locate(const std::vector<engine::PieceTableRef>& tables, Fingerprint id) {
  for (size_t i = 0; i < tables.size(); ++i) {
    if (const engine::StagedPiece* staged = tables[i]->Find(id)) return {i, staged};
  }
  return {};
}

// A source makes deltas against one version, so a fetch sticks to the first version that gave it a
// base.
void FindBase(const std::vector<CopyLayout::Base>& bases, engine::StagedPiece& staged,
              PeerFetch::Spec& fetch) {
  for (const auto& [table, version] : bases) {
    if (fetch.base != nullptr && catalog::IdOf(*fetch.base) != catalog::IdOf(*version)) continue;
    const engine::StagedPiece* same = table->FindChecked(staged.piece->id);
    // A piece's ID covers only its cuts. Under another layout, the same cuts may be of other
    // tensors.
    if (same == nullptr || same->piece->size_bytes != staged.piece->size_bytes) continue;
    staged.base = {table, same->offset_bytes, same->checksum.value()};
    if (fetch.base == nullptr) fetch.base = version;
    return;
  }
}

// Makes one fetch for each holder, with no pieces yet. Nodes that want the same pieces of a holder
// must compute the same `line`. For a GPU's share, the line is derived from the share's pieces and
// its owner's plan. For the reader's own copy, it is derived from all of the plan's pieces,
// whichever copy fetches them.
std::vector<PeerFetch::Spec> ListFetches(const CopyLayout::Inputs& inputs,
                                         const CopyLayout::NewCopy& copy,
                                         const std::vector<size_t>& pieces) {
  const wire::Version& version = inputs.found->version;
  std::vector<PeerFetch::Spec> fetches;
  for (const wire::Process& holder : version.holders()) {
    fetches.push_back({inputs.found, copy.table, inputs.signature, holder,
                       static_cast<uint64_t>(catalog::IdOf(version))});
  }
  const auto name = [&](const plan::Piece& piece) {
    fetches[version.parts(piece.rank).holder()].line += plan::SignatureOf({&piece, 1});
  };
  if (copy.owner == nullptr) {
    std::ranges::for_each(inputs.plan->pieces, name);
  } else {
    for (const size_t i : pieces) name(inputs.plan->pieces[i]);
    for (PeerFetch::Spec& fetch : fetches) {
      fetch.line += copy.owner->signature;
      fetch.is_urgent = true;
    }
  }
  return fetches;
}

// The GPU reader whose share has the piece, or null if this reader fetches it itself.
const GpuReader* FindOwner(const CopyLayout::Inputs& inputs, const FetchSplit* split,
                           const plan::Piece& piece) {
  if (split == nullptr || inputs.is_own[inputs.found->version.parts(piece.rank).holder()]) {
    return nullptr;
  }
  const auto owner = split->owners.find(piece.id);
  return owner == split->owners.end() ? nullptr : &split->readers[owner->second];
}

// Lays out a copy of `pieces`, which are indexes into the plan, and fills in their `locations`.
CopyLayout::NewCopy LayOutCopy(const CopyLayout::Inputs& inputs, const GpuReader* owner,
                               const std::vector<size_t>& pieces, size_t index,
                               std::vector<CopyLayout::Location>& locations) {
  const FoundVersion& found = *inputs.found;
  CopyLayout::NewCopy copy = {
      owner, std::make_shared<engine::PieceTable>(found.model, found.version.number(), inputs.plan,
                                                  pieces.size())};
  copy.fetches = ListFetches(inputs, copy, pieces);
  for (const size_t i : pieces) {
    const plan::Piece& piece = inputs.plan->pieces[i];
    engine::StagedPiece* staged =
        copy.table->Add(piece, Place(piece, copy.size_bytes, inputs.on_gpu));
    locations[i] = {index, staged != nullptr ? staged : copy.table->Find(piece.id)};
    if (staged == nullptr) continue;
    copy.size_bytes = staged->offset_bytes + piece.size_bytes;

    const uint32_t holder = found.version.parts(piece.rank).holder();
    if (inputs.is_own[holder]) {
      copy.own.push_back(staged);
    } else {
      FindBase(inputs.bases, *staged, copy.fetches[holder]);
      copy.fetches[holder].pieces.push_back(staged);
    }
  }
  std::erase_if(copy.fetches, [](const PeerFetch::Spec& fetch) { return fetch.pieces.empty(); });
  return copy;
}

}  // namespace

CopyLayout CopyLayout::Of(const Inputs& inputs) {
  CopyLayout layout;
  std::vector<size_t>& in_use = layout.shared_in_use;
  layout.locations.reserve(inputs.plan->pieces.size());
  layout.split = inputs.split != nullptr || inputs.gpu_readers.empty()
                     ? inputs.split
                     : FetchSplit::Among(inputs.gpu_readers);
  std::map<const GpuReader*, std::vector<size_t>> unplaced;
  for (const plan::Piece& piece : inputs.plan->pieces) {
    Location& location = layout.locations.emplace_back(Locate(inputs.shared, piece.id));
    layout.total_bytes += piece.size_bytes;
    if (location.piece == nullptr) {
      unplaced[FindOwner(inputs, layout.split.get(), piece)].push_back(layout.locations.size() - 1);
      continue;
    }
    const size_t index = std::ranges::find(in_use, location.copy) - in_use.begin();
    if (index == in_use.size()) in_use.push_back(location.copy);
    location.copy = index;
  }
  for (const auto& [owner, pieces] : unplaced) {
    const size_t index = in_use.size() + layout.new_copies.size();
    layout.new_copies.push_back(LayOutCopy(inputs, owner, pieces, index, layout.locations));
  }
  return layout;
}

}  // namespace rdmad::pull
