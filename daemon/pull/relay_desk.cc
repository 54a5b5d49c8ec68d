#include "daemon/pull/relay_desk.h"

#include <utility>

namespace rdmad::pull {

void RelayDesk::Serve(const wire::Supply& supply, Reply<engine::Relayed> reply) {
  const wire::Supply::Relay& request = supply.relay();
  const auto open = waiting_.emplace(waiting_.end(), owner_);
  open->version = catalog::VersionId{request.version_id()};
  for (int i = 0; i < request.piece_ids_size(); i += 2) {
    open->pieces.push_back(absl::MakeUint128(request.piece_ids(i), request.piece_ids(i + 1)));
  }
  if (supply.most_delta_percent() > 0) open->bases = {supply.bases().begin(), supply.bases().end()};
  open->ticket = request.ticket();
  open->reply = std::move(reply);
  open->patience = open->After(engine::kRelayPatience, [this, open] { Answer(open, {}); });
  Look(open);
}

void RelayDesk::Look(Requests::iterator request) {
  const std::vector<VersionCopyRef> stagings = cache_.Find(request->version);
  engine::Relayed relayed;
  for (const Fingerprint id : request->pieces) {
    std::optional<engine::Relayed::Checked>& found = relayed.pieces.emplace_back();
    VersionCopy* bringing = nullptr;
    for (const VersionCopyRef& staging : stagings) {
      const StagedPiece* piece = staging->Find(id);
      if (piece == nullptr) continue;
      if (piece->arrived() && piece->checksum) {
        found = {piece->In(staging->segment()), *piece->checksum};
        if (!request->bases.empty())
          found->base = FindBase(request->bases[relayed.pieces.size() - 1], *piece->piece);
        relayed.model = staging->found().model;
        relayed.version = staging->found().version.number();
      } else if (piece->fetch != nullptr && piece->fetch->IsAheadOf(request->ticket)) {
        bringing = staging.get();
      }
    }
    if (found || bringing == nullptr) continue;
    const StagedPiece& awaited = *bringing->Find(id);
    request->wait = awaited.fetch->source_wait() == wire::Offers::NONE ? wire::Offers::FOR_ARRIVAL
                                                                       : wire::Offers::FOR_RELAY;
    return bringing->WhenArrived(
        awaited, request->Then<void>([this, request](const absl::Status&) { Look(request); }));
  }
  Answer(request, std::move(relayed));
}

Slice RelayDesk::FindBase(const wire::Supply::Base& base, const plan::Piece& piece) const {
  for (const VersionCopyRef& staging : cache_.Find(catalog::VersionId{base.version_id()})) {
    const StagedPiece* same = staging->FindChecked(piece.id);
    if (same != nullptr && same->checksum == base.checksum()) return same->In(staging->segment());
  }
  return {};
}

void RelayDesk::Answer(Requests::iterator request, engine::Relayed relayed) {
  relayed.wait = request->wait;
  request->reply(std::move(relayed));
  waiting_.erase(request);
}

}  // namespace rdmad::pull
