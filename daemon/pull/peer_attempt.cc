#include "daemon/pull/peer_attempt.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "daemon/base/log.h"
#include "daemon/engine/tuning.h"
#include "daemon/fabric/fabric.h"
#include "daemon/fabric/messages.h"
#include "daemon/metrics/monitor.h"

namespace rdmad::pull {
namespace {

using engine::ReadEngine;

// After Hurry, a rail whose reads have not ended within this time is failed, so that another source
// can fetch their pieces.
constexpr absl::Duration kDrainPatience = absl::Seconds(1);

absl::Status StreamEnded() { return Unavailable("its stream of pieces has ended"); }

engine::Ports PortsOf(const std::vector<fabric::RailUse>& rails) {
  engine::Ports ports;
  ports.reserve(rails.size());
  for (const fabric::RailUse& use : rails) ports.push_back(use.rail->port);
  return ports;
}

std::set<std::shared_ptr<Port>> DistinctPortsOf(const std::vector<fabric::RailUse>& rails) {
  const engine::Ports ports = PortsOf(rails);
  return {ports.begin(), ports.end()};
}

// In bytes a second.
double RatedSpeed(const std::vector<fabric::RailUse>& rails) {
  double gbps = 0;
  for (const std::shared_ptr<Port>& port : DistinctPortsOf(rails)) gbps += port->info().rated_gbps;
  return gbps * 1e9 / 8;
}

// Streams share a total if they have the same model and the same first port. So a large model does
// not slow a small one (ALONE), and each GPU's group of ports has its own total.
engine::Share::Total SharesOf(Receiver& receiver, const ModelKey& model, const Port& first) {
  std::erase_if(receiver.shares, [](const auto& entry) { return entry.second.expired(); });
  engine::Share::Total::weak_type& known = receiver.shares[{model, first.info().name}];
  engine::Share::Total total = known.lock();
  if (total == nullptr) known = total = std::make_shared<std::atomic<uint64_t>>(0);
  return total;
}

std::vector<uint64_t> BytesOf(const ReadEngine::Tally& tally) {
  std::vector<uint64_t> bytes;
  bytes.reserve(tally.size());
  for (const ReadEngine::RailTally& rail : tally) bytes.push_back(rail.arrived_bytes);
  return bytes;
}

}  // namespace

// ---- Starting

PeerAttempt::PeerAttempt(const Dependencies& deps, Receiver& receiver, Spec spec,
                         Reply<Outcome> done)
    : Attempt(deps.pull_service.mailbox()),
      deps_(deps),
      receiver_(receiver),
      spec_(std::move(spec)),
      done_(std::move(done)) {
  const auto pins = [](const fabric::RailUse& use) { return use.rail->port->info().pins_memory(); };
  engine::RailNeeds needs = FindNeeds();
  const bool is_for_gpu = needs.extents.on_gpu != nullptr;
  if (!is_for_gpu && std::ranges::none_of(spec_.rails, pins)) {
    Start({std::vector<engine::RailSetup::Way>(spec_.rails.size())});
    return;
  }
  Offload(
      is_for_gpu ? Work::kGpu : Work::kBlocking,
      [gpus = deps.gpus, ports = PortsOf(spec_.rails), needs = std::move(needs)] {
        return engine::SetUpRails(*gpus, ports, needs);
      },
      IfOk<engine::RailSetup>(std::bind_front(&PeerAttempt::Start, this)));
}

// The pieces are in the order of their addresses.
engine::RailNeeds PeerAttempt::FindNeeds() const {
  engine::RailNeeds needs = {spec_.buffer->Hold()};
  const engine::StagedPiece& first = *spec_.pieces.front();
  if (!needs.extents.IsOnGpu(first.offset_bytes, first.piece->size_bytes))
    return {{needs.extents.home}};
  const auto has_base = [](const engine::StagedPiece* staged) { return staged->base.has_value(); };
  // Assume a single rail, which is the case where deltas are worth the most.
  needs.has_deltas =
      std::ranges::any_of(spec_.pieces, has_base) && MostDeltaPercent({spec_.rails.front()}) > 0;
  return needs;
}

uint32_t PeerAttempt::MostDeltaPercent(const std::vector<fabric::RailUse>& rails) const {
  return receiver_.deltas.MostPercent(spec_.transport, rails.front().rail->port->info().rdma,
                                      RatedSpeed(rails));
}

PeerAttempt::~PeerAttempt() {
  if (engine_ == nullptr) return;
  engine_->Stop();
  CountProgress();
}

void PeerAttempt::Start(const engine::RailSetup& setup) {
  if (setup.host_staging) spec_.on_host_staging(*setup.host_staging);
  std::vector<fabric::RailUse> used;
  std::vector<ReadEngine::Rail> rails;
  for (size_t i = 0; i < spec_.rails.size() && used.size() < engine::kMaxRails; ++i) {
    if (!setup.ways[i].chosen) continue;
    const fabric::RailUse& use = used.emplace_back(spec_.rails[i]);
    const auto first_of_port = std::ranges::find_if(
        used, [&](const fabric::RailUse& other) { return other.rail->port == use.rail->port; });
    rails.push_back({use.rail->channel.get(),
                     {use.bytes_per_second, setup.ways[i].is_far, first_of_port - used.begin()},
                     use.rail->port->info().fills_cache});
    wire::Read::End& end = *spec_.open.add_ends();
    end.set_port(use.rail->holder_port);
    end.set_opening(use.rail->holder_opening);
  }
  spec_.rails = std::move(used);
  spec_.open.set_most_delta_percent(setup.takes_deltas ? MostDeltaPercent(spec_.rails) : 0);
  takes_deltas_ = spec_.open.most_delta_percent() > 0;
  const std::set<size_t> windows = ListWindows(setup.lands);
  StartEngine(std::move(rails), setup.lands);
  OpenWindows(windows);
}

// The windows of the home that pieces may be read into.
std::set<size_t> PeerAttempt::ListWindows(bool lands) const {
  const engine::Windows windows(PortsOf(spec_.rails));
  const memory::Extents extents = spec_.buffer->Hold();
  std::set<size_t> wanted;
  for (const engine::StagedPiece* staged : spec_.pieces) {
    if (lands || (staged->base && takes_deltas_) ||
        !extents.IsOnGpu(staged->offset_bytes, staged->piece->size_bytes)) {
      wanted.emplace_hint(wanted.end(), windows.IndexOf(staged->offset_bytes));
    }
  }
  return wanted;
}

void PeerAttempt::OpenWindows(const std::set<size_t>& wanted) {
  using Registered = engine::Registrar::Registered;
  const engine::Ports ports = PortsOf(spec_.rails);
  const engine::Windows windows(ports);
  registrar_.emplace(mailbox(), ports, receiver_.slots);
  for (const size_t index : wanted) {
    const Slice window = windows.SliceOf(spec_.buffer->home(), index);
    if (std::optional<Registered> found = registrar_->Find(window, engine::kAllRails)) {
      engine_->OpenWindow(index, *std::move(found));
      continue;
    }
    registrar_->Register(window, engine::kAllRails,
                         IfOk<Registered>([this, index](Registered made) {
                           if (made.obstacle)
                             return Blame(made.obstacle->rail, made.obstacle->error);
                           engine_->OpenWindow(index, std::move(made));
                         }));
  }
}

void PeerAttempt::StartEngine(std::vector<ReadEngine::Rail> rails, bool lands) {
  uint64_t total_bytes = 0;
  for (const engine::StagedPiece* staged : spec_.pieces) total_bytes += staged->piece->size_bytes;
  const engine::Feed* feed = spec_.pieces.front()->feed;
  stream_.emplace(mailbox(), deps_.peers, rpc::Peer::Of(spec_.source, spec_.address),
                  std::move(spec_.open), std::move(spec_.pieces));
  engine_ = std::make_shared<ReadEngine>(
      runtime(), deps_.gpus,
      ReadEngine::Spec{
          .rails = std::move(rails),
          .ports = DistinctPortsOf(spec_.rails).size(),
          .lands = lands,
          .windows = engine::Windows(PortsOf(spec_.rails)),
          .slots = receiver_.slots,
          .source = spec_.source.node(),
          .table = spec_.table,
          .buffer = spec_.buffer,
          .total_bytes = total_bytes,
          .needs_credit = receiver_.throttle.limits(),
          .shares = SharesOf(receiver_, spec_.sync.model, *spec_.rails.front().rail->port),
          .feed = feed,
          .node_bytes = receiver_.bytes,
          .on_rail_failed = Callback<std::pair<size_t, absl::Status>>([this](const auto& failure) {
            deps_.monitor.Send(&metrics::Monitor::OnRetry, metrics::Retry::kPiece);
            Blame(failure.first, Finding::Of(failure.second).ToError());
          }),
          .on_destroyed = [close = stream_->HoldOpen()](
                              const ReadEngine::Tally& tally) { close(BytesOf(tally)); }},
      IfOk<ReadEngine::Report>(std::bind_front(&PeerAttempt::OnEngineDone, this)));
  started_ = Now();
  counted_bytes_.resize(spec_.rails.size());
  reading_.emplace(mailbox());
  AskForMore();
  TellProgressLater();
}

// ---- Reading

void PeerAttempt::AskForMore() {
  stream_->AskForMore(
      reading_->Then<RemoteStream::Answer>(std::bind_front(&PeerAttempt::OnAnswer, this)));
}

void PeerAttempt::OnAnswer(absl::StatusOr<RemoteStream::Answer> answer) {
  if (absl::IsNotFound(answer.status())) return Fail(Outcome::Kind::kSourceGone, answer.status());
  if (!answer.ok()) return OnError(answer.status());
  const wire::Offers& news = answer->rest;
  is_open_ = true;
  if (news.ended()) return OnError(StreamEnded());
  if (!news.damage().empty()) return OnDamage(news);
  if (!news.obstacles().empty()) return BlameObstacles(news);
  if (news.has_host_staging()) {
    const absl::Status why = fabric::FromWire(news.host_staging()).ToError();
    spec_.on_host_staging(Finding::Of(WithContext(why, "on node " + Quote(spec_.source.node()))));
  }
  if (news.wait() != wire::Offers::NONE) spec_.on_wait(news.wait());
  declined_ = declined_ || !news.declined().empty();

  for (const engine::Offer& offer : answer->offers) {
    if (offer.delta_bytes > 0U && !takes_deltas_) {
      return OnError(Unavailable("it offers a delta that was not asked for"));
    }
    has_deltas_ = has_deltas_ || offer.delta_bytes.has_value();
    unthrottled_bytes_ += offer.wire_bytes();
  }
  engine_->Add(std::move(answer->offers));
  AskThrottle();
  if (!stream_->has_more()) return engine_->Finish();
  engine_->WhenHungry(reading_->Then<void>([this](const absl::Status&) { AskForMore(); }));
}

// Takes one turn at a time, so that a slow source does not use up other sources' turns (ALONE).
void PeerAttempt::AskThrottle() {
  engine::Throttle& throttle = receiver_.throttle;
  if (!throttle.limits() || asking_throttle_ || unthrottled_bytes_ == 0) return;
  const uint64_t bytes =
      std::min(unthrottled_bytes_, std::max(throttle.turn_bytes(), plan::kMaxPieceBytes));
  unthrottled_bytes_ -= bytes;
  asking_throttle_ = true;
  throttle.Take(spec_.sync.model, bytes, reading_->Then<void>([this, bytes](const absl::Status&) {
    engine_->Credit(bytes, reading_->Then<void>([this](const absl::Status&) {
      asking_throttle_ = false;
      AskThrottle();
    }));
  }));
}

void PeerAttempt::TellProgressLater() {
  progress_ = After(engine::kProgressInterval, [this] {
    CountProgress();
    // Ignore `ended` unless the stream was already open, since this call could overtake the opening
    // call.
    auto on_told = [this, was_open = is_open_](const absl::StatusOr<wire::Offers>& answer) {
      if (answer.ok() && answer->withdrawn()) {
        Fail(Outcome::Kind::kSourceGone, NotFound("it has let go of its copy"));
      } else if (answer.ok() && answer->ended() && was_open) {
        OnError(StreamEnded());
      } else if (answer.ok()) {
        BlameObstacles(*answer);
      }
    };
    stream_->TellProgress(counted_bytes_, Then<wire::Offers>(std::move(on_told)));
    TellProgressLater();
  });
}

void PeerAttempt::CountProgress() {
  const std::vector<uint64_t> bytes = BytesOf(engine_->Measure());
  metrics::BytesByPort received;
  for (size_t rail = 0; rail < bytes.size(); ++rail) {
    if (bytes[rail] == counted_bytes_[rail]) continue;
    received.emplace_back(spec_.rails[rail].rail->port->info().name,
                          bytes[rail] - counted_bytes_[rail]);
  }
  if (!received.empty()) deps_.monitor.Send(&metrics::Monitor::OnReceived, std::move(received));
  counted_bytes_ = bytes;
}

// ---- Ending

void PeerAttempt::Stop() {
  reading_.reset();
  engine_ != nullptr ? engine_->Stop() : Finish();
}

void PeerAttempt::Hurry() {
  if (engine_ == nullptr) return;
  hurry_ = After(kDrainPatience, [this] {
    const engine::RailSet busy = engine_->busy_rails();
    for (size_t rail = 0; rail < spec_.rails.size(); ++rail) {
      if ((busy & engine::Only(rail)) == 0) continue;
      Blame(rail, Diagnose(Problem::kNoResponse, Unavailable("a relay's reads did not finish")));
    }
  });
}

std::string PeerAttempt::DescribeTrouble() const { return std::string(outcome_.why.message()); }

// Keeps the first failure, unless a later one shows that the source is the cause.
void PeerAttempt::Fail(Outcome::Kind kind, const absl::Status& why) {
  if (kind > outcome_.kind) {
    outcome_.kind = kind;
    outcome_.why = why;
  }
  Stop();
}

void PeerAttempt::Blame(size_t rail, const absl::Status& cause) {
  if (Finding::Of(cause).problem != Problem::kGpuFailed) {
    deps_.fabric.Send(&fabric::Fabric::OnRailFailed, spec_.source, spec_.rails[rail].rail, cause);
    outcome_.dropped_rail = true;
  }
  OnError(cause);
}

void PeerAttempt::BlameObstacles(const wire::Offers& news) {
  for (const wire::Offers::Obstacle& obstacle : news.obstacles()) {
    Blame(obstacle.rail(),
          WithContext(fabric::FromWire(obstacle.finding()).ToError(), "on the holder"));
  }
}

void PeerAttempt::OnDamage(const wire::Offers& news) {
  Fail(Outcome::Kind::kSourceDamaged,
       DataLoss("its copy failed its checksum there too, so no link is at fault: %s. Push the "
                "version again, and check that node's memory",
                Abbreviate(Printable(news.damage()), kKiB)));
}

void PeerAttempt::OnEngineDone(ReadEngine::Report report) {
  reading_.reset();
  outcome_.arrived = std::move(report.arrived);
  if (!report.local_failure.ok()) OnError(report.local_failure);
  if (declined_ && !stream_->has_more() && outcome_.kind == Outcome::Kind::kOver &&
      report.rejects.empty() && !report.base_lost) {
    Fail(Outcome::Kind::kSourceGone, NotFound("it does not have all of the pieces"));
  }

  std::map<size_t, ReadEngine::Reject> by_rail;
  bool has_warned = false;
  for (ReadEngine::Reject& reject : report.rejects) {
    deps_.monitor.Send(&metrics::Monitor::OnRetry, metrics::Retry::kPiece);
    if (absl::IsDataLoss(reject.error)) ++receiver_.checksum_failures;
    if (!reject.offer.delta_bytes) {
      by_rail.try_emplace(reject.rail, std::move(reject));
      continue;
    }
    // Fetch the piece whole. If the base was not at fault, the whole piece will fail too.
    reject.offer.piece->base.reset();
    if (!absl::IsDataLoss(reject.error) || std::exchange(has_warned, true)) continue;
    LogWarning(
        "a piece that was rebuilt from an earlier version is damaged, and will be fetched whole; "
        "the cause is %s from node %s, or the memory of either node",
        spec_.rails[reject.rail].rail->port->info().name, Quote(spec_.source.node()));
  }
  by_rail.empty() ? Finish() : Judge(std::move(by_rail));
}

// A rail is blamed for a bad piece only once the source has found its own bytes good (ALONE).
void PeerAttempt::Judge(std::map<size_t, ReadEngine::Reject> by_rail) {
  std::vector<uint32_t> pieces;
  pieces.reserve(by_rail.size());
  for (const auto& [rail, reject] : by_rail) pieces.push_back(reject.offer.index);
  auto on_verdict = [this, by_rail = std::move(by_rail)](const absl::StatusOr<wire::Offers>& news) {
    if (!news.ok() || news->ended()) {
      OnError(by_rail.begin()->second.error);
    } else if (!news->damage().empty()) {
      OnDamage(*news);
    } else {
      for (const auto& [rail, reject] : by_rail) {
        if (reject.nic_wrote_to_gpu) DistrustGpuDirect(rail);
        Blame(rail, reject.error);
      }
    }
    Finish();
  };
  stream_->Recheck(pieces, Then<wire::Offers>(std::move(on_verdict)));
}

void PeerAttempt::DistrustGpuDirect(size_t rail) const {
  runtime().Offload(Work::kGpu, [gpus = deps_.gpus, port = spec_.rails[rail].rail->port,
                                 info = spec_.buffer->Hold().on_gpu->gpu()->info()] {
    gpus->ladder().Distrust(port, info);
  });
}

void PeerAttempt::Record() {
  CountProgress();
  const ReadEngine::Tally tally = engine_->Measure();
  std::vector<fabric::RailUse> uses;
  std::vector<metrics::Span> spans;
  for (size_t i = 0; i < tally.size(); ++i) {
    const auto [bytes, speed] = tally[i];
    const fabric::RailRef& rail = spec_.rails[i].rail;
    // Deltas do not keep a rail busy, so they say nothing of its speed.
    uses.push_back({rail, bytes, has_deltas_ ? 0 : speed});
    if (bytes == 0) continue;
    spans.push_back({metrics::Phase::kRead,
                     absl::StrCat(rail->port->info().name, " from ", spec_.source.node()), started_,
                     Now(), bytes});
  }
  deps_.fabric.Send(&fabric::Fabric::OnRailsUsed, spec_.source, std::move(uses));
  deps_.monitor.Send(&metrics::Monitor::OnSpans, spec_.sync, std::move(spans));
  const uint64_t bytes = std::reduce(counted_bytes_.begin(), counted_bytes_.end());
  if (has_deltas_) {
    receiver_.deltas.OnShortened(spec_.transport, Now());
  } else if (bytes > 0 && outcome_.kind == Outcome::Kind::kOver) {
    receiver_.deltas.OnWhole(spec_.transport, bytes, started_, Now());
  }
}

void PeerAttempt::Finish() {
  ForgetCallbacks();
  if (engine_ != nullptr) Record();
  registrar_.reset();
  engine_.reset();
  stream_.reset();
  done_(std::move(outcome_));
}

}  // namespace rdmad::pull
