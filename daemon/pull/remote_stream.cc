#include "daemon/pull/remote_stream.h"

#include <algorithm>
#include <utility>

#include "common/status.h"
#include "daemon/fabric/messages.h"

namespace rdmad::pull {
namespace {

// The limit for one call. The source asks again for descriptions that did not fit.
constexpr size_t kMostDescriptionBytes = 8 * kMiB;

absl::Status MalformedOffers() { return Internal("the source's offers do not fit the request"); }

bool NamesOnlyRails(const wire::Offers& offers, size_t rails) {
  return std::cmp_less_equal(offers.obstacles_size(), rails) &&
         std::ranges::all_of(offers.obstacles(),
                             [&](const auto& one) { return one.rail() < rails; });
}

}  // namespace

// Closes the stream when its last owner is destroyed, on whichever thread.
class RemoteStream::Closer {
 public:
  Closer(std::shared_ptr<Mailbox> mailbox, rpc::PeerCaller peers, rpc::Peer source, uint64_t id)
      : mailbox_(std::move(mailbox)), peers_(std::move(peers)), source_(std::move(source)) {
    request_.mutable_read()->set_stream(id);
    request_.mutable_read()->set_close(true);
  }
  Closer(const Closer&) = delete;
  Closer& operator=(const Closer&) = delete;

  ~Closer() {
    mailbox_->Post([peers = peers_, source = source_, request = std::move(request_)]() mutable {
      peers.Call(source, std::move(request), {});
    });
  }

  void SetReadBytes(const std::vector<uint64_t>& bytes) {
    request_.mutable_read()->mutable_read_bytes()->Add(bytes.begin(), bytes.end());
  }

 private:
  const std::shared_ptr<Mailbox> mailbox_;
  const rpc::PeerCaller peers_;
  const rpc::Peer source_;
  wire::Request request_;
};

RemoteStream::RemoteStream(std::shared_ptr<Mailbox> owner, rpc::PeerCaller peers, rpc::Peer source,
                           wire::Read::Open open, std::vector<engine::StagedPiece*> pieces)
    : Activity(std::move(owner)),
      peers_(std::move(peers)),
      source_(std::move(source)),
      id_(runtime().Random()),
      rails_(open.ends().size()),
      pieces_(std::move(pieces)),
      closer_(std::make_shared<Closer>(mailbox(), peers_, source_, id_)),
      answered_(pieces_.size()),
      unanswered_(pieces_.size()) {
  bool has_bases = false;
  for (engine::StagedPiece* staged : pieces_) {
    open.add_piece_ids(absl::Uint128High64(staged->piece->id));
    open.add_piece_ids(absl::Uint128Low64(staged->piece->id));
    if (staged->base && staged->base->Hold(0).buffer == nullptr) staged->base.reset();
    open.add_base_checksums(staged->base ? staged->base->checksum : 0);
    has_bases = has_bases || staged->base.has_value();
  }
  if (!has_bases) open.clear_base_checksums();
  *next_.mutable_open() = std::move(open);
}

std::function<void(std::vector<uint64_t>)> RemoteStream::HoldOpen() const {
  return [closer = closer_](const std::vector<uint64_t>& bytes) { closer->SetReadBytes(bytes); };
}

void RemoteStream::AskForMore(Reply<Answer> reply) {
  next_.set_more(true);
  // Hold the Closer until the opening call ends. If the close overtook it, the stream would stay
  // open until it expired.
  auto on_offers = [this, closer = next_.has_open() ? closer_ : nullptr,
                    reply = std::move(reply)](absl::StatusOr<wire::Offers> offers) mutable {
    offers.ok() ? reply(Parse(*std::move(offers))) : reply(offers.status());
  };
  Send(std::exchange(next_, {}), Reply<wire::Offers>(std::move(on_offers)));
}

void RemoteStream::TellProgress(std::vector<uint64_t> read_bytes, Reply<wire::Offers> reply) {
  wire::Read request;
  request.mutable_read_bytes()->Add(read_bytes.begin(), read_bytes.end());
  Send(std::move(request), std::move(reply));
}

void RemoteStream::Recheck(const std::vector<uint32_t>& pieces, Reply<wire::Offers> reply) {
  wire::Read request;
  request.mutable_recheck()->Add(pieces.begin(), pieces.end());
  Send(std::move(request), std::move(reply));
}

void RemoteStream::OnBatchFinished(uint64_t batch) {
  finished_.push_back(batch);
  if (has_more()) Send({}, {});  // Otherwise the close will soon free it.
}

void RemoteStream::Send(wire::Read request, Reply<wire::Offers> reply) {
  request.set_stream(id_);
  request.mutable_finished()->Add(finished_.begin(), finished_.end());
  wire::Request call;
  *call.mutable_read() = std::move(request);
  auto on_response = [this, told = std::exchange(finished_, {}),
                      reply = std::move(reply)](absl::StatusOr<wire::Response> response) mutable {
    if (response.ok() && !NamesOnlyRails(response->offers(), rails_)) response = MalformedOffers();
    if (response.ok()) return reply(std::move(*response->mutable_offers()));
    finished_.insert(finished_.end(), told.begin(), told.end());
    reply(response.status());
  };
  peers_.Call(source_, std::move(call), Then<wire::Response>(std::move(on_response)));
}

absl::StatusOr<RemoteStream::Answer> RemoteStream::Parse(wire::Offers offers) {
  Answer answer;
  for (const wire::Offers::Batch& batch : offers.batches()) {
    RDMAD_RETURN_IF_ERROR(ParseBatch(batch, answer.offers));
  }
  for (const uint32_t piece : offers.declined()) RDMAD_RETURN_IF_ERROR(MarkAnswered(piece));
  for (size_t bytes = 0; const uint32_t piece : offers.undescribed()) {
    if (piece >= pieces_.size()) return MalformedOffers();
    if (bytes > kMostDescriptionBytes) break;
    wire::Read::Description& description = *next_.add_descriptions();
    description.set_index(piece);
    WritePiece(*pieces_[piece]->piece, *description.mutable_piece());
    bytes += description.ByteSizeLong();
  }
  offers.clear_batches();
  answer.rest = std::move(offers);
  return answer;
}

absl::Status RemoteStream::ParseBatch(const wire::Offers::Batch& batch,
                                      std::vector<engine::Offer>& offers) {
  const int count = batch.pieces_size();
  if (std::cmp_greater(count, unanswered_) || batch.regions_size() > count ||
      batch.checksums_size() != count || batch.in_regions_size() != count ||
      batch.offsets_size() != count || batch.delta_bytes_size() != count) {
    return MalformedOffers();
  }
  std::shared_ptr<const void> hold;
  if (batch.id() != 0) {
    hold = {nullptr, [tell = Callback<uint64_t>([this](uint64_t id) { OnBatchFinished(id); }),
                      id = batch.id()](const void*) { tell(id); }};
  }
  std::vector<std::shared_ptr<const engine::RemoteRegion>> regions;
  for (const wire::Offers::Region& written : batch.regions()) {
    engine::RemoteRegion region = {.by_rail = std::vector<RemoteSlice>(rails_), .hold = hold};
    if (written.rails().empty() || written.rails_size() != written.slices_size()) {
      return MalformedOffers();
    }
    for (int i = 0; const uint32_t rail : written.rails()) {
      if (rail >= rails_) return MalformedOffers();
      region.rails |= engine::Only(rail);
      region.by_rail[rail] = fabric::FromWire(written.slices(i++));
    }
    regions.push_back(std::make_shared<const engine::RemoteRegion>(std::move(region)));
  }
  if (regions.empty()) regions = standing_;
  if (batch.id() == 0) standing_ = regions;

  for (int i = 0; i < count; ++i) {
    RDMAD_RETURN_IF_ERROR(MarkAnswered(batch.pieces(i)));
    engine::Offer& offer = offers.emplace_back(engine::Offer{.piece = pieces_[batch.pieces(i)],
                                                             .index = batch.pieces(i),
                                                             .checksum = batch.checksums(i),
                                                             .offset_bytes = batch.offsets(i)});
    if (batch.delta_bytes(i) >= 0) {
      offer.delta_bytes = batch.delta_bytes(i);
      if (!offer.piece->base || *offer.delta_bytes >= offer.piece->piece->size_bytes) {
        return MalformedOffers();
      }
      offer.base = *offer.piece->base;
    }
    if (offer.wire_bytes() == 0) continue;
    if (batch.in_regions(i) >= regions.size()) return MalformedOffers();
    offer.region = regions[batch.in_regions(i)];
  }
  return absl::OkStatus();
}

// A second offer of a piece would write to it again, perhaps after it had been checked (CHECKED).
absl::Status RemoteStream::MarkAnswered(uint32_t piece) {
  if (piece >= answered_.size() || answered_[piece]) return MalformedOffers();
  answered_[piece] = true;
  --unanswered_;
  return absl::OkStatus();
}

}  // namespace rdmad::pull
