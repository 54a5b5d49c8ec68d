#include "daemon/pull/pull_request.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/text.h"
#include "daemon/base/log.h"
#include "daemon/catalog/catalog.h"
#include "daemon/catalog/roster.h"
#include "daemon/gpu/gpus.h"
#include "daemon/plan/documents.h"
#include "daemon/plan/piece_list.h"
#include "daemon/plan/planner.h"

namespace rdmad::pull {
namespace {

constexpr int kMaxTries = 8;
// The pause before a retry when a holder may have died. kMaxTries of these outlast the time that
// the catalog may take to notice a death.
constexpr absl::Duration kObituaryPause = absl::Seconds(2);

// The wait for memory ends this much before the stage's deadline, because its error says more.
constexpr absl::Duration kMemoryLead = absl::Milliseconds(20);

// Handling up to this many pieces inline takes less time than waking a worker.
constexpr size_t kFewPieces = 512;

void AddRoute(v1::Staged& staged, const v1::Route& route) {
  if (std::ranges::none_of(staged.routes(), [&](const v1::Route& known) {
        return known.node() == route.node() && known.transport() == route.transport();
      })) {
    *staged.add_routes() = route;
  }
}

absl::Status CopyDamaged() {
  return NotFound(
      "this node's copy was found damaged; pull it again, and check this node's memory");
}

}  // namespace

PullRequest::PullRequest(const Dependencies& deps, CopyCache& cache, Receiver& receiver,
                         Reader reader, VersionQuery query)
    : Activity(deps.pull_service.mailbox()),
      deps_(deps),
      cache_(cache),
      receiver_(receiver),
      reader_(std::move(reader)),
      query_(std::move(query)),
      deadline_(Now() + query_.timeout),
      stopwatch_(deps.monitor, "pull for " + reader_.client),
      waiter_(*this, [this] { return DescribeState(); }) {
  receiver.draining ? Fail(Draining(deps.self.node())) : Search();
}

void PullRequest::Wait(absl::Duration wait, Reply<v1::WaitStagedResponse> reply) {
  waiter_.Park(wait, std::move(reply));
  if ((result_ && try_.delivery == nullptr) || std::exchange(warning_untold_, false)) Answer();
}

void PullRequest::MoveToHost() {
  if (try_.delivery == nullptr && try_.sources != nullptr && !try_.sources->gpu.empty())
    Deliver("");
}

void PullRequest::TellOfWarning() { warning_untold_ = !waiter_.Answer(); }

void PullRequest::Search() {
  deadline_timer_ = At(deadline_, [this] {
    OnError(
        DeadlineExceeded("timed out after %s: %s", FormatSeconds(query_.timeout), DescribeWait()));
  });
  const auto on_found = [this](FoundVersion found) {
    try_.found = std::move(found);
    sync_ = metrics::Sync::Of(try_.found->model, try_.found->version);
    if (try_.found->takes_part) {
      deps_.roster.Send(&catalog::Roster::AddReader, reader_.session, query_.model,
                        try_.found->version.life(), try_.found->version.sequence());
    }
    found_at_ = found_at_.value_or(Now());
    stopwatch_.Lap(sync_, metrics::Phase::kWait);
    deps_.versions.Send(&parts::Versions::ListPlacements,
                        IfOk<Placements>(std::bind_front(&PullRequest::MakePlan, this)));
  };
  try_.search = std::make_unique<VersionSearch>(deps_, query_, IfOk<FoundVersion>(on_found),
                                                [this] { TellOfWarning(); });
}

void PullRequest::MakePlan(const Placements& placements) {
  const FoundVersion& found = *try_.found;
  std::vector<plan::Reach> reach;
  plan::Arrangements arrangements;
  for (int rank = 0; rank < found.version.parts_size(); ++rank) {
    if (deps_.IsSelf(found.HolderOf(rank))) {
      const auto known = placements.find(found.version.parts(rank).id());
      const auto [gpu, arrangement] =
          known != placements.end() ? known->second : parts::Placement();
      const bool can_map = gpu.empty() || gpu == reader_.gpu;
      reach.push_back(can_map ? plan::Reach::kLocal : plan::Reach::kNear);
      if (can_map && arrangement != nullptr) arrangements[rank] = arrangement;
    } else {
      reach.push_back(found.members->Find(found.HolderOf(rank)) != nullptr ? plan::Reach::kRemote
                                                                           : plan::Reach::kGone);
    }
  }
  deps_.planner.Send(&plan::Planner::GetPlan, found.manifest, reader_.wants, std::move(reach),
                     std::move(arrangements),
                     IfOk<plan::PlanRef>(std::bind_front(&PullRequest::VetPlan, this)));
}

// Pieces whose holder is gone must come from the store, or from a relay that has exactly those
// pieces. Failing both, the plan is remade from the pieces that relays do have.
void PullRequest::VetPlan(plan::PlanRef plan) {
  const FoundVersion& found = *try_.found;
  std::vector<bool> lost = FindLostRanks(*plan);
  const auto first_lost = std::ranges::find(lost, true);
  if (first_lost == lost.end() || found.in_store.ok()) return UsePlan(std::move(plan));
  const absl::Status error =
      found.Lost(found.HolderOf(static_cast<int>(first_lost - lost.begin())));
  if (found.relays.empty()) return OnError(error);
  const auto has_it = [signature = plan::SignatureOf(plan->pieces)](const Relay& relay) {
    return relay.Has(signature);
  };
  if (!relays_failed_ && std::ranges::any_of(found.relays, has_it)) return UsePlan(std::move(plan));
  try_.replanning = std::make_unique<Replanning>(
      deps_, found, std::move(plan), std::move(lost),
      Then<plan::PlanRef>([this, error](absl::StatusOr<plan::PlanRef> made) {
        if (made.ok()) return UsePlan(*std::move(made));
        OnError(MarkLost(
            {error.code(), absl::StrCat(made.status().message(), ", and ", error.message())}));
      }));
}

// Marks each rank whose holder is gone, and that has pieces in the plan which this node lacks.
std::vector<bool> PullRequest::FindLostRanks(const plan::Plan& plan) const {
  const FoundVersion& found = *try_.found;
  std::vector<bool> gone;
  for (const wire::Process& holder : found.version.holders()) {
    gone.push_back(found.members->Find(holder) == nullptr && !deps_.IsSelf(holder));
  }
  std::vector<bool> lost(found.version.parts().size());
  if (std::ranges::count(gone, true) == 0) return lost;
  const std::vector<VersionCopyRef> here = cache_.Find(catalog::IdOf(found.version));
  for (const plan::Piece& piece : plan.pieces) {
    const auto has_it = [&](const VersionCopyRef& copy) { return copy->Find(piece.id) != nullptr; };
    if (gone[found.version.parts(piece.rank).holder()] && std::ranges::none_of(here, has_it)) {
      lost[piece.rank] = true;
    }
  }
  return lost;
}

void PullRequest::UsePlan(plan::PlanRef plan) {
  try_.plan = std::move(plan);
  stopwatch_.Lap(sync_, metrics::Phase::kPlan);
  deps_.documents.Send(&plan::Documents::Add, try_.plan->install,
                       IfOk<plan::DocumentRef>([this](plan::DocumentRef install) {
                         try_.install = std::move(install);
                         LeaseLocalParts();
                       }));
}

void PullRequest::LeaseLocalParts() {
  std::vector<uint64_t> parts;
  for (const int rank : try_.plan->local_ranks)
    parts.push_back(try_.found->version.parts(rank).id());
  deps_.versions.Send(&parts::Versions::Grant, std::move(parts),
                      parts::LeaseTerms{reader_.client, try_.found->Describe(), deadline_},
                      Then<parts::LeaseRef>([this](absl::StatusOr<parts::LeaseRef> lease) {
                        if (!lease.ok()) return StartOver(lease.status(), !query_.version);
                        try_.lease = *std::move(lease);
                        LayOutPieces();
                      }));
}

// The lease on this node's own parts is idle for as long as the other pieces wait for memory.
void PullRequest::ReviewLeaseLater() {
  try_.lease_review = After(parts::kIdleAfter, [this] {
    const auto give_up = Callback<absl::Status>([this](const absl::Status& why) {
      if (LacksMemory()) StartOver(why, !query_.version);
    });
    deps_.versions.Send(&parts::Versions::SetIdle, try_.lease, LacksMemory() ? give_up : nullptr);
    if (LacksMemory()) ReviewLeaseLater();
  });
}

bool PullRequest::LacksMemory() const {
  return std::ranges::any_of(try_.copies,
                             [](const VersionCopyRef& copy) { return copy->buffer() == nullptr; });
}

void PullRequest::LayOutPieces() {
  const catalog::VersionId version = catalog::IdOf(try_.found->version);
  if (const CopyCache::Turn other = cache_.FindTurn(version)) {
    return other->push_back(Then<void>([this](const absl::Status&) { LayOutPieces(); }));
  }
  VersionCopy::Spec rest = {.found = std::make_shared<const FoundVersion>(*try_.found),
                            .plan = try_.plan,
                            .signature = plan::SignatureOf(try_.plan->pieces),
                            .gpu = reader_.gpu,
                            .client = reader_.session,
                            .memory_deadline = deadline_ - kMemoryLead};
  CopyLayout::Inputs inputs = {rest.found, rest.plan, rest.signature, {}, !rest.gpu.empty()};
  for (const wire::Process& holder : rest.found->version.holders()) {
    inputs.is_own.push_back(deps_.IsSelf(holder));
  }
  std::vector<VersionCopyRef> shared = cache_.Find(version);
  for (const VersionCopyRef& copy : shared) inputs.shared.push_back(copy->table());
  for (const VersionCopyRef& base : cache_.FindBases(*rest.found, rest.signature)) {
    inputs.bases.push_back({base->table(), base->version()});
  }

  if (inputs.on_gpu) {
    inputs.split = receiver_.gpu_readers.FindSplit(query_.model);
    inputs.gpu_readers = receiver_.gpu_readers.List(query_.model);
  }
  const bool must_split = inputs.split == nullptr && !inputs.gpu_readers.empty();
  try_.signature = rest.signature;
  try_.laying_out = {cache_.TakeTurn(version), std::move(shared), std::move(rest)};
  if (try_.plan->pieces.size() <= kFewPieces && !must_split)
    return GatherPieces(CopyLayout::Of(inputs));
  Offload(
      Work::kCompute, [inputs = std::move(inputs)] { return CopyLayout::Of(inputs); },
      IfOk<CopyLayout>(std::bind_front(&PullRequest::GatherPieces, this)));
}

void PullRequest::GatherPieces(CopyLayout layout) {
  auto [turn, shared, rest] = std::exchange(try_.laying_out, {});
  try_.total_bytes = layout.total_bytes;
  try_.locations =
      std::make_shared<const std::vector<CopyLayout::Location>>(std::move(layout.locations));
  for (const size_t i : layout.shared_in_use) try_.copies.push_back(shared[i]);
  try_.found_copies = try_.copies.size();
  if (layout.split != nullptr) receiver_.gpu_readers.KeepSplit(query_.model, layout.split);
  for (CopyLayout::NewCopy& made : layout.new_copies) {
    VersionCopy::Spec spec = rest;
    const GpuReader* owner = made.owner;
    if (owner != nullptr) std::tie(spec.gpu, spec.client) = std::tie(owner->gpu, owner->session);
    const VersionCopyRef& copy = try_.copies.emplace_back(
        std::make_shared<VersionCopy>(deps_, std::move(spec), std::move(made), receiver_));
    if (owner == nullptr) try_.own_copy = copy.get();
    cache_.Add(copy);
  }
  try_.unfinished = try_.copies.size();
  if (try_.unfinished == 0) return Deliver(reader_.gpu);
  if (!try_.lease->parts.empty()) ReviewLeaseLater();
  for (size_t i = 0; i < try_.copies.size(); ++i) {
    try_.copies[i]->WhenDone(Then<void>(std::bind_front(&PullRequest::OnCopyDone, this, i)));
  }
}

void PullRequest::OnCopyDone(size_t index, const absl::Status& result) {
  const bool is_own = index >= try_.found_copies;
  // Another reader's copy can fail over a deadline or a holder that does not concern this reader,
  // so a retry may help (ALONE).
  if (!result.ok() && !absl::IsUnavailable(result) && !absl::IsNotFound(result)) {
    return StartOver(result, /*could_help=*/!is_own);
  }
  if (!result.ok()) {
    return deps_.catalog.Send(&catalog::Catalog::ReadHoldings, query_.model,
                              Then<catalog::ModelView>([this, result, is_own](const auto& view) {
                                if (view.ok()) NoteHoldings(deps_, *view, query_, *try_.found);
                                OnSourcesFailed(result, is_own);
                              }));
  }
  cache_.Keep(*try_.copies[index]);
  if (--try_.unfinished == 0 && HasDamagedCopy())
    return StartOver(CopyDamaged(), /*could_help=*/true);
  if (try_.delivery != nullptr) return try_.delivery->OnAllArrived();
  // Pieces are copied from other GPUs while the reader's own are still coming.
  const VersionCopy* own = try_.own_copy;
  const bool only_own_is_left = try_.unfinished == 1 && own != nullptr && !own->done() &&
                                own->buffer() != nullptr && !HasDamagedCopy();
  if (try_.unfinished == 0 || only_own_is_left) Deliver(reader_.gpu);
}

void PullRequest::Deliver(const std::string& gpu) {
  Delivery::Spec spec = {.sources = {.plan = try_.plan, .gpu = gpu, .locations = try_.locations},
                         .mirror = {.purpose = "a shared copy of " + try_.found->Describe(),
                                    .deadline = deadline_,
                                    .affinity = static_cast<uint64_t>(reader_.session),
                                    .gpu = gpu,
                                    .client = reader_.session}};
  for (const parts::PartRef& part : try_.lease->parts) spec.sources.parts.push_back({part});
  for (const VersionCopyRef& copy : try_.copies) {
    spec.sources.copies.push_back(
        {.table = copy->table(), .buffer = copy->buffer(), .is_own = copy.get() == try_.own_copy});
  }
  try_.delivery = std::make_unique<Delivery>(
      deps_, std::move(spec),
      Then<StagedSourcesRef>([this](absl::StatusOr<StagedSourcesRef> sources) {
        if (!sources.ok()) return StartOver(sources.status(), !result_ && HasDamagedCopy());
        OnDelivered(*std::move(sources));
      }));
  if (try_.unfinished == 0) try_.delivery->OnAllArrived();
}

void PullRequest::OnDelivered(StagedSourcesRef sources) {
  try_.delivery.reset();
  try_.sources = std::move(sources);
  result_ ? Answer() : Succeed();
}

// A peer that reads from this node can reveal damage at any time (CHECKED).
bool PullRequest::HasDamagedCopy() const {
  return std::ranges::any_of(try_.copies,
                             [](const VersionCopyRef& copy) { return copy->table()->withdrawn(); });
}

void PullRequest::OnSourcesFailed(const absl::Status& error, bool is_own) {
  if (absl::IsUnavailable(error) && is_own && (OthersHaveCopies() || try_.found->has_fallback)) {
    // If the holder turns out to be dead, the next try makes do with the pieces that others have,
    // or with an older version.
    return StartOver(error, /*could_help=*/true, kObituaryPause);
  }
  // A version that is gone may have a replica or a successor.
  StartOver(error, absl::IsNotFound(error) || !is_own);
}

bool PullRequest::OthersHaveCopies() const {
  return std::ranges::any_of(try_.found->relays,
                             [this](const Relay& relay) { return !deps_.IsSelf(relay.process); });
}

void PullRequest::StartOver(const absl::Status& error, bool could_help, absl::Duration pause) {
  // Reset the count if each try misses a different version: a fast trainer is no reason to give up
  // before the deadline.
  const catalog::VersionId tried = catalog::IdOf(try_.found->version);
  if (absl::IsNotFound(error) && std::exchange(missed_, tried) != tried) tries_ = 0;
  if (!could_help || ++tries_ == kMaxTries || Now() + pause >= deadline_) return OnError(error);
  deps_.monitor.Send(&metrics::Monitor::OnRetry, metrics::Retry::kPull);
  stopwatch_.Lap(sync_, metrics::Phase::kTransfer, MeasureProgress().done_bytes());
  relays_failed_ = !try_.found->relays.empty();
  Restart(pause);
}

void PullRequest::Restart(absl::Duration pause) {
  ForgetCallbacks();
  waiter_.Answer();
  try_ = {};
  deadline_timer_ = After(pause, [this] { Search(); });  // Search sets the deadline again.
}

void PullRequest::OnError(const absl::Status& error) {
  if (!IsLost(error) || !try_.found || !query_.wants_newest()) return Fail(error);
  query_.PassOver(try_.found->version, error);
  relays_failed_ = false;
  Restart(absl::ZeroDuration());
}

void PullRequest::Fail(const absl::Status& error) {
  lost_ = IsLost(error);
  deps_.monitor.Send(&metrics::Monitor::OnEnded, metrics::Ending::kPullFailed);
  if (try_.plan != nullptr)
    stopwatch_.Lap(sync_, metrics::Phase::kTransfer, MeasureProgress().done_bytes());
  const std::string subject = try_.found ? try_.found->Describe() : query_.Describe();
  LogWarning("%s could not pull %s: %s", reader_.client,
             try_.found ? try_.found->DescribeForLog() : query_.DescribeForLog(), error.message());
  SetFailure(WithContext(error, "cannot pull " + subject), *result_.emplace().mutable_failure());
  found_at_.reset();
  ForgetCallbacks();
  try_ = {};
  waiter_.Answer();
}

void PullRequest::Succeed() {
  deadline_timer_.Cancel();
  deps_.monitor.Send(&metrics::Monitor::OnEnded, metrics::Ending::kPullStaged);
  stopwatch_.Lap(sync_, metrics::Phase::kTransfer, try_.total_bytes);
  v1::Staged& staged = *result_.emplace().mutable_staged();
  staged.set_run(try_.found->version.run());
  staged.set_version(try_.found->version.number());
  staged.set_plan(try_.install->id);
  staged.set_sequence(try_.found->version.sequence());
  if (try_.found->takes_part) staged.set_life(try_.found->version.life());
  const std::vector<uint64_t>& newer = try_.found->passed_over;
  staged.mutable_passed_over()->Add(newer.begin(), newer.end());

  std::optional<Finding> host_staging = try_.sources->host_staging;
  for (const VersionCopyRef& copy : try_.copies) {
    staged.set_transfer_seconds(
        std::max(staged.transfer_seconds(), absl::ToDoubleSeconds(copy->transfer_time())));
    for (const v1::Route& route : copy->routes()) AddRoute(staged, route);
    // A planned spill from another reader's GPU does not concern this reader.
    const std::optional<Finding>& why = copy->host_staging();
    if (why && (copy.get() == try_.own_copy || !IsPlanned(*why))) NoteReason(host_staging, why);
  }
  if (host_staging) {
    staged.set_host_staging(host_staging->ToString());
    staged.set_host_staging_is_planned(IsPlanned(*host_staging));
  }
  NoteGpuReader();
  Answer();
}

// Only a GPU that had room in this step, and has a NIC, can take a share of the next step's fetch.
void PullRequest::NoteGpuReader() {
  SegmentRef on_gpu = try_.sources->mirror;
  for (const StagedSources::Copy& copy : try_.sources->copies) {
    if (copy.extents.on_gpu != nullptr) on_gpu = copy.extents.on_gpu;
  }
  if (on_gpu == nullptr) return;
  const auto ports = deps_.gpus->proximity().PortsBeside(on_gpu->gpu()->info().pci_address);
  if (ports.empty()) return;
  receiver_.gpu_readers.Add(query_.model, {reader_.gpu, ports.front(), reader_.session, try_.plan,
                                           try_.signature, try_.found->version.sequence()});
}

// A staged answer has an entry for each piece, so a worker builds it on demand.
void PullRequest::Answer() {
  if (!waiter_.waiting()) return;
  v1::WaitStagedResponse response = DescribeState();
  Reply<v1::WaitStagedResponse> reply = waiter_.Take();
  if (!response.has_staged()) return reply(std::move(response));
  runtime().Offload(try_.plan->pieces.size() <= kFewPieces ? Work::kBrief : Work::kCompute,
                    [response = std::move(response), sources = try_.sources,
                     node = deps_.self.node(), reply = std::move(reply)]() mutable {
                      sources->Write(node, *response.mutable_staged());
                      reply(std::move(response));
                    });
}

std::string PullRequest::DescribeWait() const {
  if (!try_.found) return try_.search->DescribeWait();
  for (const VersionCopyRef& copy : try_.copies) {
    if (std::string wait = copy->DescribeWait(); !wait.empty()) return wait;
  }
  return try_.delivery != nullptr ? "it is being copied from or to a GPU"
                                  : "planning had not finished";
}

v1::WaitStagedResponse PullRequest::DescribeState() const {
  v1::WaitStagedResponse response;
  if (result_ && HasDamagedCopy()) {
    SetFailure(WithContext(CopyDamaged(), "cannot pull " + try_.found->Describe()),
               *response.mutable_failure());
    return response;
  }
  if (result_ && try_.delivery == nullptr) return *result_;
  *response.mutable_pending() = MeasureProgress();
  if (try_.search != nullptr) response.set_warning(try_.search->warning());
  return response;
}

v1::Progress PullRequest::MeasureProgress() const {
  v1::Progress progress;
  if (try_.locations == nullptr) return progress;
  progress.set_total_bytes(try_.total_bytes);
  for (const auto& [copy, piece] : *try_.locations) {
    if (piece->arrived()) progress.set_done_bytes(progress.done_bytes() + piece->piece->size_bytes);
  }
  return progress;
}

void PullRequest::OnInstalled(const Install& install) const {
  if (staged() == nullptr) return;
  const absl::Time end = std::max(Now() - install.age, stopwatch_.lap_began());
  const uint64_t bytes =
      std::reduce(try_.plan->wanted_bytes.begin(), try_.plan->wanted_bytes.end());
  stopwatch_.Record(sync_, metrics::Phase::kInstall,
                    std::max(end - install.length, stopwatch_.lap_began()), end, bytes);
}

void PullRequest::Report(metrics::StatusReport& report) const {
  if (!found_at_) return;
  metrics::StatusReport::Transfer& transfer = metrics::AddTransfer(
      report, "pull", sync_.model, sync_.version, reader_.client, Now() - *found_at_);
  const metrics::Phase before_install =
      try_.plan == nullptr ? metrics::Phase::kPlan : metrics::Phase::kTransfer;
  transfer.set_phase(metrics::NameOf(result_ ? metrics::Phase::kInstall : before_install));
  const v1::Progress progress = MeasureProgress();
  transfer.set_done_bytes(progress.done_bytes());
  transfer.set_total_bytes(progress.total_bytes());
}

}  // namespace rdmad::pull
