#include "daemon/pull/source_read.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "daemon/engine/tuning.h"
#include "daemon/fabric/fabric.h"
#include "daemon/metrics/monitor.h"
#include "daemon/pull/archive_attempt.h"
#include "daemon/pull/peer_attempt.h"
#include "transports/disk/disk_transport.h"

namespace rdmad::pull {
namespace {

// Retries in a row that bring no piece, before the source is given up.
constexpr int kMaxFruitlessAttempts = 5;
constexpr int kMaxFruitlessAttemptsOfRelay = 1;  // The fetch has other sources.
constexpr absl::Duration kPausePerAttempt = absl::Milliseconds(100);

fabric::Route RouteWithoutHolder(const std::string& node) {
  fabric::Route route = {.fallback_codes = {"holder-gone"}};
  route.description.set_node(node);
  route.description.set_transport(kDiskTransport);
  route.description.set_fallback_cause("The daemon that held it has stopped or restarted.");
  route.description.set_reason(
      "Using the store: the daemon that held it has stopped or restarted.");
  return route;
}

std::string FindGpuAddress(const memory::Buffer& buffer) {
  const SegmentRef extent = buffer.Hold().on_gpu;
  return extent == nullptr ? "" : extent->gpu()->info().pci_address;
}

// Whether `route` beats `other`, which must be a fallback route.
bool IsBetter(const fabric::Route& route, const fabric::Route& other) {
  const auto is_rdma = [](const fabric::Route& r) {
    return r.rails.front().rail->port->info().rdma;
  };
  return route.description.transport() != other.description.transport() &&
         (route.description.fallback_cause().empty() || (is_rdma(route) && !is_rdma(other)));
}

}  // namespace

SourceRead::SourceRead(const Dependencies& deps, Spec spec, Receiver& receiver, Reply<void> done)
    : Activity(deps.pull_service.mailbox()),
      deps_(deps),
      spec_(std::move(spec)),
      receiver_(receiver),
      done_(std::move(done)) {
  FindRoute();
}

void SourceRead::Stop() {
  stopped_ = true;
  attempt_ != nullptr ? attempt_->Stop() : Finish(absl::CancelledError());
}

void SourceRead::Hurry() {
  if (attempt_ != nullptr) attempt_->Hurry();
}

std::string SourceRead::DescribeTrouble() const {
  std::string trouble = attempt_ != nullptr ? attempt_->DescribeTrouble() : "";
  if (trouble.empty()) trouble = std::string(trouble_.message());
  return trouble.empty() ? "" : absl::StrCat(" (", trouble, ")");
}

void SourceRead::FindRoute() {
  const PieceSource& source = spec_.source;
  if (source.kind == PieceSource::Kind::kStore) {
    return StartAttempt(RouteWithoutHolder(source.node.node()));
  }
  deps_.fabric.Send(&fabric::Fabric::FindRoute, source.node, FindGpuAddress(*spec_.buffer),
                    IfOk<fabric::Route>(std::bind_front(&SourceRead::VetRoute, this)));
}

void SourceRead::VetRoute(fabric::Route route) {
  if (spec_.source.kind != PieceSource::Kind::kRelay) return StartAttempt(std::move(route));
  if (route.description.transport() == kDiskTransport) {
    return Finish(Unavailable("only the store connects it to this node"));
  }
  if (!spec_.rival || route.description.fallback_cause().empty()) {
    return StartAttempt(std::move(route));
  }
  auto compare = [this,
                  route = std::move(route)](const absl::StatusOr<fabric::Route>& rival) mutable {
    if (!rival.ok() || !IsBetter(*rival, route)) return StartAttempt(std::move(route));
    Finish(Unavailable("it is reached only over %s, and the holder over %s",
                       route.description.transport(), rival->description.transport()));
  };
  deps_.fabric.Send(&fabric::Fabric::FindRoute, *spec_.rival, std::string(),
                    Then<fabric::Route>(std::move(compare)));
}

void SourceRead::StartAttempt(fabric::Route route) {
  const std::string transport = route.description.transport();
  for (const std::string& code : route.fallback_codes) {
    deps_.monitor.Send(&metrics::Monitor::OnFallback, transport, code);
  }
  std::vector<engine::StagedPiece*> pieces = spec_.pieces;
  pieces.resize(std::min(pieces.size(), engine::kMaxPiecesInStream));
  Reply<Outcome> ended = IfOk<Outcome>(std::bind_front(&SourceRead::OnOutcome, this, route));

  reads_store_ = transport == kDiskTransport;
  spec_.on_route(route.address, reads_store_);
  if (reads_store_) {
    attempt_ = std::make_unique<ArchiveAttempt>(
        deps_, receiver_,
        ArchiveAttempt::Spec{spec_.found, spec_.table, spec_.buffer, std::move(pieces)},
        std::move(ended));
    return;
  }
  attempt_ = std::make_unique<PeerAttempt>(
      deps_, receiver_,
      PeerAttempt::Spec{metrics::Sync::Of(spec_.found->model, spec_.found->version),
                        spec_.source.node, route.address, transport, std::move(route.rails),
                        NameSubject(pieces), spec_.table, spec_.buffer, std::move(pieces),
                        spec_.on_host_staging, spec_.on_wait},
      std::move(ended));
}

wire::Read::Open SourceRead::NameSubject(const std::vector<engine::StagedPiece*>& pieces) const {
  wire::Read::Open open;
  const wire::Version* base = spec_.base.get();
  if (spec_.source.kind == PieceSource::Kind::kRelay) {
    open.set_version_id(static_cast<uint64_t>(catalog::IdOf(spec_.found->version)));
    open.set_ticket(spec_.ticket);
    if (base != nullptr) open.set_base_version_id(static_cast<uint64_t>(catalog::IdOf(*base)));
    return open;
  }
  open.set_lease(spec_.lease);
  std::map<int, uint32_t> index_of;  // By rank.
  for (const auto& [rank, part] : spec_.source.parts) {
    index_of[rank] = open.parts_size();
    open.add_parts(part);
    if (base != nullptr)
      open.add_base_parts(rank < base->parts_size() ? base->parts(rank).id() : 0);
  }
  for (const engine::StagedPiece* staged : pieces) {
    open.add_piece_parts(index_of.at(staged->piece->rank));
  }
  return open;
}

void SourceRead::OnOutcome(const fabric::Route& route, const Outcome& outcome) {
  attempt_.reset();
  if (!outcome.arrived.empty()) {
    fruitless_attempts_ = 0;
    spec_.on_arrived(route.description, outcome.arrived);
  }
  // After Stop, another SourceRead may have taken over these pieces.
  if (stopped_) return Finish(absl::CancelledError());
  std::erase_if(spec_.pieces, [](const engine::StagedPiece* piece) { return piece->arrived(); });
  if (spec_.pieces.empty()) return Finish(absl::OkStatus());

  const absl::Status why = WithContext(outcome.why, "over " + route.description.transport());
  switch (outcome.kind) {
    case Outcome::Kind::kOver:  // The rest had a bad base, or did not fit in one stream.
      return FindRoute();
    case Outcome::Kind::kSourceGone:
      return Finish(NotFound("%s", why.message()));
    case Outcome::Kind::kSourceDamaged:
      return Finish(outcome.why);
    case Outcome::Kind::kFailed:
      // The store's route has a nominal rail, whose failure makes the link try another transport.
      if (reads_store_ && !route.rails.empty() && Finding::Of(why).problem != Problem::kGpuFailed) {
        deps_.fabric.Send(&fabric::Fabric::OnRailFailed, spec_.source.node,
                          route.rails.front().rail, outcome.why);
      }
      // Falling back to a route's other rails does not count as a retry.
      if (outcome.dropped_rail && route.rails.size() > 1 && ++rails_dropped_ < engine::kMaxRails) {
        trouble_ = why;
        return FindRoute();
      }
      return Retry(why);
  }
}

// Called when there is no route. NOT_FOUND means that the source has left the cluster.
void SourceRead::OnError(const absl::Status& error) {
  absl::IsNotFound(error) ? Finish(error) : Retry(error);
}

void SourceRead::Retry(const absl::Status& error) {
  trouble_ = error;
  reads_store_ = false;
  const bool is_relay = spec_.source.kind == PieceSource::Kind::kRelay;
  if (++fruitless_attempts_ <= (is_relay ? kMaxFruitlessAttemptsOfRelay : kMaxFruitlessAttempts)) {
    deps_.monitor.Send(&metrics::Monitor::OnRetry, metrics::Retry::kRoute);
    pause_ = After((fruitless_attempts_ - 1) * kPausePerAttempt, [this] { FindRoute(); });
    return;
  }
  const Finding finding = Finding::Of(error);
  const std::string text =
      finding.problem == Problem::kUnexpected ? finding.message : finding.ToString();
  Finish(absl::IsDataLoss(error) ? DataLoss("%s", text) : Unavailable("%s", text));
}

void SourceRead::Finish(const absl::Status& result) {
  ForgetCallbacks();
  attempt_.reset();
  done_(result);
}

}  // namespace rdmad::pull
