#include "daemon/push/maxima_exchange.h"

#include <algorithm>
#include <ranges>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/check.h"
#include "common/text.h"
#include "daemon/push/sealed_parts.h"
#include "kernels/checksum.h"

namespace rdmad::push {
namespace {

// Ranks 0, 8, 16 and so on are hubs, which gives one hub for each node of eight GPUs. Every rank
// calls every hub, so their number is capped.
constexpr int kRanksPerHub = 8;
constexpr int kMostHubs = 64;

constexpr absl::Duration kLongestHubWait = absl::Seconds(10);  // So that a lost call is noticed.
constexpr absl::Duration kHubRetryInterval = absl::Milliseconds(200);

int ChooseHubRank(const std::string& tensor, int hubs) {
  return static_cast<int>(Checksum(std::as_bytes(std::span(tensor))) % hubs) * kRanksPerHub;
}

}  // namespace

MaximaExchange::MaximaExchange(const Dependencies& deps, wire::PoolMaxima caller, int world_size,
                               absl::Duration timeout, catalog::ModelView view)
    : Activity(deps.pushes.mailbox()),
      deps_(deps),
      caller_(std::move(caller)),
      hubs_(std::min(static_cast<int>(CeilDiv(world_size, kRanksPerHub)), kMostHubs)),
      timeout_(timeout),
      deadline_(Now() + timeout),
      deadline_timer_(At(deadline_, [this] { OnDeadline(); })),
      view_(std::move(view)),
      waiter_(*this, [this] { return DescribeAwaited(); }) {}

absl::Status MaximaExchange::Share(const v1::CutBoxes& boxes) {
  RDMAD_RETURN_IF_ERROR(failure_);
  if (Now() >= deadline_) return DeadlineExceeded("the time for sharing maxima is over");
  size_bytes_ += (2 * boxes.ByteSizeLong()) + sizeof(Batch);  // The answers are no larger.
  RDMAD_RETURN_IF_ERROR(deps_.workspace.CheckFits(size_bytes_, "a rank's maxima of FP8 blocks"));

  Batch& batch = batches_.emplace_back();
  v1::CutBoxes one;  // Concatenated protobuf messages parse as one.
  one.add_boxes();
  for (const v1::CutBox& box : boxes.boxes()) {
    const int hub_rank = ChooseHubRank(box.name(), hubs_);
    Portion& portion = batch.portions[hub_rank];
    portion.hub_rank = hub_rank;
    portion.count += box.maxima_size();
    *one.mutable_boxes(0) = box;
    RDMAD_CHECK(one.AppendToString(&portion.boxes));
    batch.order.emplace_back(hub_rank, box.maxima_size());
  }
  Route();
  return absl::OkStatus();
}

void MaximaExchange::Wait(uint32_t batch, absl::Duration wait,
                          Reply<v1::WaitMaximaResponse> reply) {
  if (!failure_.ok()) return reply(failure_);
  if (batch >= batches_.size()) {
    return reply(InvalidArgument("this push has shared no batch %d; count from 0", batch));
  }
  waiter_.Answer();
  awaited_ = batch;
  waiter_.Park(wait, std::move(reply));
  if (IsAnswered(batches_[batch])) waiter_.Answer();
}

void MaximaExchange::OnViewChanged(const catalog::ModelView& view) {
  view_ = view;
  Route();
}

void MaximaExchange::Fail(const absl::Status& error) {
  failure_.Update(error);
  ForgetCallbacks();
  batches_.clear();
  waiter_.Take()(failure_);
}

// Sends each portion to its hub. A hub's rank may turn out to be on a different node than in the
// last step. The portion is then sent again to the new hub, even if it was answered, since the
// ranks that come later will ask there.
void MaximaExchange::Route() {
  const std::map<int, wire::Process> nodes = LocateRanks(
      view_, caller_.attempt().life(), [](int rank) { return rank % kRanksPerHub == 0; });
  for (Batch& batch : batches_) {
    for (auto& [rank, portion] : batch.portions) {
      if (!portion.answer && portion.hub && view_.members->HasLeft(*portion.hub)) {
        return Fail(HolderLeft(*portion.hub, rank));
      }
      const auto node = nodes.find(rank);
      if (node == nodes.end() || (portion.hub && rpc::IsSameProcess(*portion.hub, node->second))) {
        continue;
      }
      portion.hub = node->second;
      Ask(portion);
    }
  }
}

void MaximaExchange::Ask(Portion& portion) {
  const wire::Process& hub = *portion.hub;
  const wire::Member* member = view_.members->Find(hub);
  if (member == nullptr) return OnAnswer(portion, Unavailable("it is not in the catalog"));
  // Wait at most half of the remaining time, so that the hub reports what it lacks before the
  // deadline.
  const absl::Duration wait = std::min((deadline_ - Now()) / 2, kLongestHubWait);
  wire::Request request;
  wire::PoolMaxima& question = *request.mutable_pool_maxima() = caller_;
  question.set_revision(view_.record->revision());
  question.set_boxes(portion.boxes);
  question.set_wait_ms(absl::ToInt64Milliseconds(wait));
  question.set_timeout_ms(absl::ToInt64Milliseconds(timeout_));
  deps_.peers.Call(deps_.IsSelf(hub) ? rpc::Peer() : rpc::Peer::Of(*member), std::move(request),
                   Then<wire::Response>([this, &portion, hub](const auto& response) {
                     if (rpc::IsSameProcess(hub, *portion.hub)) OnAnswer(portion, response);
                   }),
                   wait + rpc::kPeerCallTimeout);
}

void MaximaExchange::OnAnswer(Portion& portion, const absl::StatusOr<wire::Response>& response) {
  const absl::Status& status = response.status();
  if (absl::IsInvalidArgument(status) || absl::IsResourceExhausted(status)) return Fail(status);
  if (status.ok() && std::cmp_equal(response->pooled().maxima_size(), portion.count)) {
    portion.answer.emplace(response->pooled().maxima().begin(), response->pooled().maxima().end());
    if (IsAnswered(batches_[awaited_])) waiter_.Answer();
    return;
  }
  portion.lacking =
      status.ok() ? Printable(response->pooled().lacking())
                  : absl::StrFormat("node %s (%s)", Quote(portion.hub->node()), status.message());
  if (Now() + kHubRetryInterval >= deadline_) return;
  portion.retry = After(kHubRetryInterval, [this, &portion] { Ask(portion); });
}

void MaximaExchange::OnDeadline() {
  for (const Batch& batch : batches_) {
    for (const auto& [rank, portion] : batch.portions) {
      if (portion.answer) continue;
      std::string awaited = portion.lacking;
      if (awaited.empty()) {
        awaited = portion.hub ? "node " + Quote(portion.hub->node())
                              : absl::StrCat("rank ", rank, " to begin");
      }
      return Fail(DeadlineExceeded(
          "timed out after %s waiting for %s. Ranks whose shards share an FP8 scale wait for each "
          "other, so all must push at the same time, with the same fp8 and shards that leave no "
          "gap",
          FormatSeconds(timeout_), awaited));
    }
  }
}

bool MaximaExchange::IsAnswered(const Batch& batch) {
  return std::ranges::all_of(std::views::values(batch.portions),
                             [](const Portion& portion) { return portion.answer.has_value(); });
}

v1::WaitMaximaResponse MaximaExchange::DescribeAwaited() const {
  v1::WaitMaximaResponse response;
  const Batch& batch = batches_[awaited_];
  response.set_pending(!IsAnswered(batch));
  if (response.pending()) return response;
  std::map<int, size_t> used;
  for (const auto& [rank, count] : batch.order) {
    const uint32_t* next = batch.portions.at(rank).answer->data() + used[rank];
    response.mutable_maxima()->Add(next, next + count);
    used[rank] += count;
  }
  return response;
}

}  // namespace rdmad::push
