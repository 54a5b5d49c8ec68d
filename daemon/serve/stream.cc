#include "daemon/serve/stream.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/text.h"
#include "daemon/base/log.h"
#include "daemon/engine/tuning.h"
#include "daemon/fabric/fabric.h"
#include "daemon/fabric/messages.h"
#include "daemon/gpu/movement.h"
#include "daemon/metrics/monitor.h"

namespace rdmad::serve {
namespace {

// Looking up this few pieces takes less time than waking a worker.
constexpr int kFewPieces = 4;

void WriteObstacle(const Obstacle& obstacle, wire::Offers& offers) {
  wire::Offers::Obstacle& written = *offers.add_obstacles();
  written.set_rail(static_cast<uint32_t>(obstacle.rail));
  *written.mutable_finding() = fabric::ToWire(Finding::Of(obstacle.error));
}

// Reports every failed port, since one reset or one switch failure takes down several at once.
void WriteObstacles(const fabric::FoundPorts& ports, wire::Offers& offers) {
  for (size_t rail = 0; rail < ports.size(); ++rail) {
    if (!ports[rail].ok()) WriteObstacle({rail, ports[rail].status()}, offers);
  }
}

}  // namespace

// ---- Opening

Stream::Stream(const Dependencies& deps, Shared& shared, std::string reader, wire::Read::Open open,
               parts::LeaseRef lease)
    : Activity(deps.piece_server.mailbox()),
      deps_(deps),
      shared_(shared),
      reader_(std::move(reader)),
      ends_(open.ends().begin(), open.ends().end()),
      sent_bytes_(ends_.size()),
      lease_(std::move(lease)),
      opening_(Opening{std::move(open)}),
      poll_interval_(engine::kShortestMarkInterval) {
  const wire::Read::Open& request = opening_->request;
  const auto list = [](const auto& ids) { return std::vector<uint64_t>(ids.begin(), ids.end()); };
  const bool wants_deltas = request.most_delta_percent() > 0 && !request.base_checksums().empty();
  if (request.parts().empty()) {
    deps.find_copies(request.version_id(), Await(opening_->copies));
    if (wants_deltas) deps.find_copies(request.base_version_id(), Await(opening_->base_copies));
  } else {
    if (lease_ == nullptr) {
      deps.versions.Send(&parts::Versions::Grant, list(request.parts()),
                         parts::LeaseTerms{.holder = "node " + Quote(reader_)}, Await(lease_));
    }
    if (wants_deltas) {
      deps.versions.Send(&parts::Versions::Peek, list(request.base_parts()),
                         Await(opening_->base_parts));
    }
  }
  FindPorts();
}

template <typename T>
Reply<T> Stream::Await(T& answer) {
  ++opening_->unanswered;
  return IfOk<T>([this, &answer](T value) {
    answer = std::move(value);
    if (--opening_->unanswered == 0) FindOrders();
  });
}

void Stream::FindPorts() {
  auto on_found = [this, done = Await(opening_->ports)](fabric::FoundPorts found) mutable {
    WriteObstacles(found, news_);
    if (!news_.obstacles().empty()) {
      ForgetCallbacks();
      opening_.reset();
      return Answer();
    }
    Ports ports;
    for (absl::StatusOr<std::shared_ptr<Port>>& port : found) ports.push_back(*std::move(port));
    done(std::move(ports));
  };
  deps_.fabric.Send(&fabric::Fabric::FindPorts, ends_,
                    IfOk<fabric::FoundPorts>(std::move(on_found)));
}

void Stream::FindOrders() {
  std::vector<Origin> origins;
  for (size_t i = 0; lease_ != nullptr && i < lease_->parts.size(); ++i) {
    Origin& origin = origins.emplace_back(Origin{lease_->parts[i]});
    if (i < opening_->base_parts.size()) origin.base_part = opening_->base_parts[i];
    model_ = origin.part->model;
    version_ = origin.part->version;
  }
  opening_->base_parts.clear();
  for (engine::PieceTableRef& copy : opening_->copies) {
    model_ = copy->model();
    version_ = copy->version();
    origins.push_back({.copy = std::move(copy)});
  }
  const uint64_t ticket = opening_->request.ticket();
  const Work kind =
      opening_->request.piece_ids_size() <= 2 * kFewPieces ? Work::kBrief : Work::kCompute;
  Offload(
      kind,
      [request = std::move(opening_->request), origins = std::move(origins),
       base_copies = std::move(opening_->base_copies)]() mutable {
        return ListOrders(request, std::move(origins), base_copies);
      },
      IfOk<Orders>([this, ticket](Orders orders) { Start(ticket, std::move(orders)); }));
}

void Stream::Start(uint64_t ticket, Orders orders) {
  outbox_.emplace(mailbox(), shared_.throttle, model_, [this] { Collect(); });
  supply_.emplace(mailbox(),
                  Supply::Spec{reader_, ticket, std::move(opening_->ports), deps_.gpus,
                               &shared_.slots, [this] { Collect(); }},
                  std::move(orders));
  opening_.reset();
  Poll();
}

// ---- The reader's calls

void Stream::Serve(const wire::Read& request, Reply<wire::Offers> reply) {
  CountProgress(request);
  if (outbox_) {
    for (const uint64_t batch : request.finished()) outbox_->Finish(batch);
  }
  if (!request.recheck().empty()) return Recheck(request, std::move(reply));
  if (!request.more()) {
    const bool is_heeded = !request.read_bytes().empty() && !request.close();
    return is_heeded ? TellIfReadable(std::move(reply)) : reply(wire::Offers());
  }
  waiter_ = std::move(reply);
  patience_ = After(engine::kOfferPatience, [this] { OnNoNews(); });
  if (supply_) supply_->Describe(request);
  Collect();
}

// One-sided reads cannot be counted as they happen, so the reader counts them.
void Stream::CountProgress(const wire::Read& request) {
  // Until then the ports' names are unchecked, and must not become metrics' keys (BOUNDED).
  if (!supply_) return;
  metrics::BytesByPort sent;
  for (int rail = 0; rail < request.read_bytes_size() && std::cmp_less(rail, sent_bytes_.size());
       ++rail) {
    if (request.read_bytes(rail) <= sent_bytes_[rail]) continue;
    const uint64_t bytes = request.read_bytes(rail) - sent_bytes_[rail];
    sent_bytes_[rail] += bytes;
    shared_.sent_bytes += bytes;
    sent.emplace_back(ends_[rail].port(), bytes);
  }
  if (!sent.empty()) deps_.monitor.Send(&metrics::Monitor::OnSent, std::move(sent));
}

uint64_t Stream::sent_bytes() const { return std::reduce(sent_bytes_.begin(), sent_bytes_.end()); }

// Answers a progress report with any failed ports or withdrawal. The reader may have all its offers
// already, so this may be the only call that can tell it.
void Stream::TellIfReadable(Reply<wire::Offers> reply) {
  wire::Offers answer;
  answer.set_withdrawn(supply_ && supply_->IsWithdrawn());
  auto add_obstacles = [answer](const fabric::FoundPorts& found) mutable {
    WriteObstacles(found, answer);
    return std::move(answer);
  };
  deps_.fabric.Send(&fabric::Fabric::FindPorts, ends_,
                    std::move(reply).From<fabric::FoundPorts>(std::move(add_obstacles)));
}

// Hashes again the pieces that failed the reader's check. If they fail here too, the rail is not to
// blame.
void Stream::Recheck(const wire::Read& request, Reply<wire::Offers> reply) {
  if (std::cmp_greater(request.recheck_size(), engine::kMaxRails)) {
    return reply(InvalidArgument("a reader may have one piece checked for each rail"));
  }
  std::vector<std::pair<uint32_t, Outbox::Offered>> pieces;
  Work kind = Work::kCompute;
  for (const uint32_t piece : request.recheck()) {
    std::optional<Outbox::Offered> offered = outbox_ ? outbox_->Find(piece) : std::nullopt;
    if (!offered) return reply(InvalidArgument("a piece that is to be checked is not on offer"));
    kind = gpu::WorkOn(*offered->bytes.segment, kind);
    pieces.emplace_back(piece, *std::move(offered));
  }
  auto find_damaged = [pieces = std::move(pieces)]() -> absl::StatusOr<std::optional<uint32_t>> {
    for (const auto& [piece, offered] : pieces) {
      RDMAD_ASSIGN_OR_RETURN(const uint64_t checksum, gpu::ChecksumOf(offered.bytes));
      if (checksum != offered.checksum) return std::optional(piece);
    }
    return std::optional<uint32_t>();
  };
  auto on_checked = [this, reply = std::move(reply)](
                        const absl::StatusOr<std::optional<uint32_t>>& damaged) mutable {
    if (!damaged.ok()) return reply(damaged.status());
    wire::Offers answer;
    if (damaged->has_value()) {
      const Origin& origin = supply_->OriginOf(**damaged);
      if (origin.copy != nullptr) origin.copy->Withdraw();
      TellOfDamage(DataLoss("a piece has changed in memory since it was hashed"), answer);
    }
    reply(std::move(answer));
  };
  Offload(kind, std::move(find_damaged), Then<std::optional<uint32_t>>(std::move(on_checked)));
}

void Stream::TellOfDamage(const absl::Status& damage, wire::Offers& answer) const {
  LogWarning("%s is damaged on this node: %s", catalog::DescribeVersion(model_, version_),
             damage.message());
  answer.set_damage(std::string(damage.message()));
}

// ---- Answers

void Stream::Poll() {
  polled_at_ = Now();
  poll_due_ = false;
  wait_ = supply_->Poll();
  poll_interval_ = std::min(2 * poll_interval_, engine::kLongestMarkInterval);
  Collect();
}

void Stream::Collect() {
  if (supply_) {
    Supply::News news = supply_->TakeNews();
    if (!news.ready.empty()) {
      poll_interval_ = engine::kShortestMarkInterval;
      stuck_for_ = absl::ZeroDuration();
    }
    outbox_->Add(std::move(news.ready));
    news_.mutable_declined()->Add(news.declined.begin(), news.declined.end());
    if (news.host_staging) *news_.mutable_host_staging() = fabric::ToWire(*news.host_staging);
    if (news.obstacle && news_.obstacles().empty()) WriteObstacle(*news.obstacle, news_);
    if (!news.damage.ok()) TellOfDamage(news.damage, news_);
    error_.Update(news.error);
  }
  if (!waiter_.pending()) return;
  const bool has_news = !error_.ok() || !news_.declined().empty() || !news_.obstacles().empty() ||
                        !news_.damage().empty();
  if (has_news || (supply_ && (outbox_->has_offers() || !supply_->ListUndescribed().empty()))) {
    return Answer();
  }
  if (wait_ != wire::Offers::NONE && !std::exchange(poll_due_, true)) {
    poll_ = At(polled_at_ + poll_interval_, [this] { Poll(); });
  }
}

// Fails a stream that is stuck. Only the source can tell a hung GPU from a wait for a relay or for
// the rate limit.
void Stream::OnNoNews() {
  const bool is_working = wait_ == wire::Offers::NONE && (!outbox_ || outbox_->is_empty());
  stuck_for_ = is_working ? stuck_for_ + engine::kOfferPatience : absl::ZeroDuration();
  if (stuck_for_ < engine::kLongestPreparation) return Answer();
  OnError(Unavailable("it has had no piece ready for %s; its GPU or its workers may have hung",
                      FormatSeconds(stuck_for_)));
}

void Stream::Answer() {
  patience_.Cancel();
  if (!waiter_.pending()) return;
  if (!error_.ok()) return waiter_(error_);
  wire::Offers answer = std::exchange(news_, {});
  if (supply_) {
    outbox_->Write(answer);
    for (const uint32_t piece : supply_->ListUndescribed()) answer.add_undescribed(piece);
  }
  answer.set_wait(wait_);
  waiter_(std::move(answer));
}

void Stream::OnError(const absl::Status& error) {
  ForgetCallbacks();
  opening_.reset();
  error_ = error;
  Answer();
}

}  // namespace rdmad::serve
