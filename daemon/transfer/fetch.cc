#include "daemon/transfer/fetch.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "daemon/fabric/fabric.h"
#include "daemon/transfer/store_round.h"
#include "transports/disk/disk_transport.h"

namespace rdmad {
namespace {

constexpr int kMaxFruitlessRounds = 5;
constexpr absl::Duration kPausePerRound = absl::Milliseconds(100);

Route RouteWithoutHolder(const std::string& node) {
  Route route;
  route.description.set_node(node);
  route.description.set_transport(kDiskTransport);
  route.description.set_fallback_cause("The daemon that held it has stopped or restarted.");
  route.description.set_reason(route.description.fallback_cause() + " The store has a copy.");
  return route;
}

}  // namespace

Fetch::Fetch(const NodeContext& context, Spec spec, Receiver& receiver, Reply<void> done)
    : Activity(context.scheduler.mailbox()),
      context_(context),
      spec_(std::move(spec)),
      receiver_(receiver),
      done_(std::move(done)),
      missing_(spec_.pieces.size()) {
  const wire::Member* member = spec_.found->members->Find(spec_.holder);
  if (member == nullptr) return;
  std::map<int, uint64_t> parts;
  for (const StagedPiece* staged : spec_.pieces) {
    parts[staged->piece->rank] = spec_.found->version.parts(staged->piece->rank).id();
  }
  lease_ = std::make_unique<RemoteLease>(context, member->address(), std::move(parts),
                                         Then<void>(std::bind_front(&Fetch::Finish, this)));
}

Fetch::~Fetch() = default;

void Fetch::Start(SegmentRef segment) {
  segment_ = std::move(segment);
  if (done_.pending()) FindRoute();
}

std::string Fetch::DescribeWait() const {
  absl::Status trouble = rail_round_ != nullptr ? rail_round_->trouble() : absl::OkStatus();
  trouble.Update(trouble_);
  const bool writing = store_round_ != nullptr && !store_round_->is_reading();
  return absl::StrCat("node ", Quote(spec_.holder.node()), " has yet to deliver ", missing_, " of ",
                      spec_.pieces.size(), " pieces",
                      writing ? ", as the version is still being written to the store" : "",
                      trouble.ok() ? "" : absl::StrCat(" (", trouble.message(), ")"));
}

void Fetch::FindRoute() {
  if (lease_ == nullptr) return StartRound(RouteWithoutHolder(spec_.holder.node()));
  context_.fabric.Send(&Fabric::FindRoute, spec_.holder,
                       IfOk<Route>([this](Route route) { StartRound(std::move(route)); }));
}

void Fetch::StartRound(Route route) {
  std::deque<StagedPiece*> pieces;
  std::ranges::copy_if(spec_.pieces, std::back_inserter(pieces),
                       [](const StagedPiece* piece) { return piece->transport.empty(); });
  v1::Route& description = route.description;
  description.clear_rails();
  description.clear_findings();
  const OnPiece on_piece = std::bind_front(&Fetch::OnPieceDone, this, description);
  const bool from_store = description.transport() == kDiskTransport;

  Reply<void> ended = Then<void>([this, from_store, rails = route.rails,
                                  transport = description.transport()](const absl::Status& result) {
    if (result.ok()) return Finish(result);
    if (from_store && !rails.empty() && !absl::IsNotFound(result) &&
        Finding::Of(result).problem != Problem::kGpuFailed) {
      context_.fabric.Send(&Fabric::OnRailFailed, spec_.holder, rails.front().rail, result);
    }
    OnError(WithContext(result, "over " + transport));
  });
  if (from_store) {
    store_round_ = std::make_unique<StoreRound>(
        context_, StoreRound::Spec{spec_.found, spec_.plan, segment_, std::move(pieces), on_piece},
        std::move(ended));
  } else {
    rail_round_ = std::make_unique<RailRound>(
        context_, *lease_, receiver_.landing,
        RailRound::Spec{spec_.holder, std::move(route.rails), segment_, std::move(pieces), on_piece,
                        [this](const Finding& why) { host_staging_ = why.ToString(); }},
        std::move(ended));
  }
}

void Fetch::OnPieceDone(const v1::Route& route, StagedPiece& piece, bool intact) {
  if (!intact) {
    ++receiver_.checksum_failures;
    return;
  }
  piece.transport = route.transport();
  routes_.try_emplace(route.transport(), route);
  receiver_.bytes += piece.piece->size_bytes;
  --missing_;
  fruitless_rounds_ = 0;
}

// A round has failed, or there was no route for one.
void Fetch::OnError(const absl::Status& error) {
  if (absl::IsNotFound(error)) return Finish(error);  // The version or its holder is gone.
  rail_round_.reset();
  store_round_.reset();
  trouble_ = error;
  if (++fruitless_rounds_ <= kMaxFruitlessRounds) {
    pause_ = After((fruitless_rounds_ - 1) * kPausePerRound, [this] { FindRoute(); });
    return;
  }
  const Finding finding = Finding::Of(error);
  const std::string text =
      finding.problem == Problem::kUnexpected ? finding.message : finding.ToString();
  Finish(absl::IsDataLoss(error) ? DataLoss("%s", text) : Unavailable("%s", text));
}

void Fetch::Finish(const absl::Status& result) {
  ForgetCallbacks();
  rail_round_.reset();
  store_round_.reset();
  lease_.reset();
  done_(WithContext(result, "fetching from node " + Quote(spec_.holder.node())));
}

}  // namespace rdmad
