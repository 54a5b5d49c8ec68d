#include "daemon/relay/relay_desk.h"

#include <utility>

namespace rdmad {

void RelayDesk::Serve(const wire::Supply::Relay& request, Reply<Relayed> reply) {
  const auto open = waiting_.emplace(waiting_.end(), owner_);
  open->version = VersionId{request.version_id()};
  for (int i = 0; i < request.piece_ids_size(); i += 2) {
    open->pieces.push_back(absl::MakeUint128(request.piece_ids(i), request.piece_ids(i + 1)));
  }
  open->ticket = request.ticket();
  open->reply = std::move(reply);
  open->patience = open->After(kRelayPatience, [this, open] { Answer(open, {}); });
  Look(open);
}

void RelayDesk::Look(Requests::iterator request) {
  const std::vector<StagingRef> stagings = cache_.Find(request->version);
  Relayed relayed;
  for (const Fingerprint id : request->pieces) {
    std::optional<Relayed::Checked>& found = relayed.pieces.emplace_back();
    Staging* bringing = nullptr;
    for (const StagingRef& staging : stagings) {
      const StagedPiece* piece = staging->Find(id);
      if (piece == nullptr) continue;
      if (piece->arrived() && piece->checksum) {
        found = {piece->In(staging->segment()), *piece->checksum};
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

void RelayDesk::Answer(Requests::iterator request, Relayed relayed) {
  relayed.wait = request->wait;
  request->reply(std::move(relayed));
  waiting_.erase(request);
}

}  // namespace rdmad
