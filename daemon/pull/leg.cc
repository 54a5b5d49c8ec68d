#include "daemon/pull/leg.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "daemon/fabric/fabric.h"
#include "daemon/metrics/monitor.h"
#include "daemon/pull/store_round.h"
#include "transports/disk/disk_transport.h"

namespace rdmad::pull {
namespace {

constexpr int kMaxFruitlessRounds = 5;
constexpr int kMaxFruitlessRoundsOfRelay = 1;  // There are others.
constexpr absl::Duration kPausePerRound = absl::Milliseconds(100);

fabric::Route RouteWithoutHolder(const std::string& node) {
  fabric::Route route;
  route.description.set_node(node);
  route.description.set_transport(kDiskTransport);
  route.description.set_fallback_cause("The daemon that held it has stopped or restarted.");
  route.description.set_reason(
      "Using the store: the daemon that held it has stopped or restarted.");
  return route;
}

void CountFallbacks(const Dependencies& deps, const fabric::Route& route) {
  const v1::Route& way = route.description;
  if (route.rails.empty())
    deps.monitor.Send(&metrics::Monitor::OnFallback, way.transport(), "holder-gone");
  for (const v1::Finding& finding : way.findings()) {
    // The cause cites the most telling finding for each transport that was passed over.
    if (!absl::StrContains(way.fallback_cause(), absl::StrCat("[", finding.code(), "]"))) continue;
    deps.monitor.Send(&metrics::Monitor::OnFallback, way.transport(), finding.code());
  }
}

// `other` is a route that is not the first choice.
bool IsBetter(const fabric::Route& route, const fabric::Route& other) {
  const auto is_rdma = [](const fabric::Route& r) {
    return r.rails.front().rail->port->info().rdma;
  };
  return route.description.transport() != other.description.transport() &&
         (route.description.fallback_cause().empty() || (is_rdma(route) && !is_rdma(other)));
}

}  // namespace

Leg::Leg(const Dependencies& deps, Spec spec, Receiver& receiver, Reply<void> done)
    : Activity(deps.pull_service.mailbox()),
      deps_(deps),
      spec_(std::move(spec)),
      receiver_(receiver),
      done_(std::move(done)) {
  FindRoute();
}

Leg::~Leg() = default;

void Leg::Stop() {
  stopped_ = true;
  if (rail_round_ != nullptr) return rail_round_->Stop();
  if (store_round_ != nullptr) return store_round_->Stop();
  Finish(absl::CancelledError());
}

void Leg::Hurry() {
  if (rail_round_ != nullptr) rail_round_->Hurry();
}

std::string Leg::DescribeTrouble() const {
  absl::Status trouble = rail_round_ != nullptr ? rail_round_->trouble() : absl::OkStatus();
  trouble.Update(trouble_);
  const bool writing = store_round_ != nullptr && !store_round_->is_reading();
  return absl::StrCat(writing ? ", as the version is still being written to the store" : "",
                      trouble.ok() ? "" : absl::StrCat(" (", trouble.message(), ")"));
}

void Leg::FindRoute() {
  const PieceSource& source = spec_.source;
  if (source.kind == PieceSource::Kind::kStore)
    return StartRound(RouteWithoutHolder(source.node.node()));
  deps_.fabric.Send(&fabric::Fabric::FindRoute, source.node,
                    IfOk<fabric::Route>(std::bind_front(&Leg::VetRoute, this)));
}

void Leg::VetRoute(fabric::Route route) {
  if (spec_.source.kind != PieceSource::Kind::kRelay) return StartRound(std::move(route));
  if (route.description.transport() == kDiskTransport) {
    return Finish(Unavailable("only the store connects it to this node"));
  }
  if (!spec_.rival || route.description.fallback_cause().empty())
    return StartRound(std::move(route));
  auto compare = [this,
                  route = std::move(route)](const absl::StatusOr<fabric::Route>& rival) mutable {
    if (!rival.ok() || !IsBetter(*rival, route)) return StartRound(std::move(route));
    Finish(Unavailable("it is reached only over %s, and the holder over %s",
                       route.description.transport(), rival->description.transport()));
  };
  deps_.fabric.Send(&fabric::Fabric::FindRoute, *spec_.rival,
                    Then<fabric::Route>(std::move(compare)));
}

void Leg::StartRound(fabric::Route route) {
  std::deque<StagedPiece*> pieces;
  std::ranges::copy_if(spec_.pieces, std::back_inserter(pieces),
                       [](const StagedPiece* piece) { return !piece->arrived(); });
  CountFallbacks(deps_, route);
  v1::Route& description = route.description;
  description.clear_rails();
  description.clear_findings();
  const bool from_store = description.transport() == kDiskTransport;
  const OnPiece on_piece = [this, description, from_store](StagedPiece& piece, bool intact) {
    if (intact) fruitless_rounds_ = 0;
    if (intact && from_store)
      deps_.monitor.Send(&metrics::Monitor::OnReceived, kDiskTransport, piece.piece->size_bytes);
    spec_.on_piece(description, piece, intact);
  };
  Reply<void> ended = Then<void>([this, from_store, rails = route.rails,
                                  transport = description.transport()](const absl::Status& result) {
    if (result.ok() || stopped_) return Finish(result);
    if (from_store && !rails.empty() && !absl::IsNotFound(result) &&
        Finding::Of(result).problem != Problem::kGpuFailed) {
      deps_.fabric.Send(&fabric::Fabric::OnRailFailed, spec_.source.node, rails.front().rail,
                        result);
    }
    OnError(WithContext(result, "over " + transport));
  });
  if (from_store) {
    store_round_ = std::make_unique<StoreRound>(
        deps_,
        StoreRound::Spec{spec_.found, spec_.plan, spec_.segment, std::move(pieces), on_piece},
        std::move(ended));
    return;
  }
  if (spec_.lease == nullptr) TakeLease(route.address);
  spec_.lease->MoveTo(route.address);
  rail_round_ = std::make_unique<RailRound>(
      deps_, *spec_.lease, receiver_,
      RailRound::Spec{metrics::Sync::Of(spec_.found->model, spec_.found->version),
                      spec_.source.node, description.transport(), std::move(route.rails),
                      spec_.segment, std::move(pieces), on_piece, spec_.on_host_staging},
      std::move(ended));
}

void Leg::TakeLease(const std::string& address) {
  RemoteLease::Subject subject = {spec_.source.parts};
  if (spec_.source.kind == PieceSource::Kind::kRelay) {
    subject.relay.emplace().set_version_id(
        static_cast<uint64_t>(catalog::IdOf(spec_.found->version)));
    subject.relay->set_ticket(spec_.ticket);
  }
  spec_.lease = std::make_shared<RemoteLease>(deps_, rpc::Peer::Of(spec_.source.node, address),
                                              std::move(subject), Reply<void>());
}

// A round has failed, or there was no route for one.
void Leg::OnError(const absl::Status& error) {
  if (absl::IsNotFound(error)) return Finish(error);  // The pieces or their source are gone.
  rail_round_.reset();
  store_round_.reset();
  trouble_ = error;
  const bool is_relay = spec_.source.kind == PieceSource::Kind::kRelay;
  if (++fruitless_rounds_ <= (is_relay ? kMaxFruitlessRoundsOfRelay : kMaxFruitlessRounds)) {
    deps_.monitor.Send(&metrics::Monitor::OnRetry, metrics::Retry::kRoute);
    pause_ = After((fruitless_rounds_ - 1) * kPausePerRound, [this] { FindRoute(); });
    return;
  }
  const Finding finding = Finding::Of(error);
  const std::string text =
      finding.problem == Problem::kUnexpected ? finding.message : finding.ToString();
  Finish(absl::IsDataLoss(error) ? DataLoss("%s", text) : Unavailable("%s", text));
}

void Leg::Finish(const absl::Status& result) {
  ForgetCallbacks();
  rail_round_.reset();
  store_round_.reset();
  spec_.lease.reset();
  done_(result);
}

}  // namespace rdmad::pull
