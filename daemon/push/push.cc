#include "daemon/push/push.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "daemon/archive/archive.h"
#include "daemon/base/limits.h"
#include "daemon/base/log.h"
#include "daemon/catalog/catalog.h"
#include "daemon/catalog/roster.h"
#include "daemon/parts/versions.h"
#include "daemon/plan/documents.h"
#include "daemon/plan/planner.h"
#include "daemon/push/committer.h"
#include "transports/finding.h"

namespace rdmad::push {
namespace {

// How long a push waits for a new arrangement before it goes ahead without one.
constexpr absl::Duration kArrangementPatience = absl::Seconds(2);

constexpr absl::Duration kPushRetryInterval = absl::Milliseconds(200);

// Only rank 0 needs to hear of every rank's part. If all nodes did, a commit would cost `ranks *
// nodes` messages. So other ranks follow the parts only after this long, to learn what is holding
// up the commit.
constexpr absl::Duration kCommitPatience = absl::Milliseconds(100);

// How long a push waits for a rival trainer to go. The rival may have just ended, with the news
// still on its way.
constexpr absl::Duration kSuccessionPatience = absl::Seconds(1);

// The node on which the life's rank 0 is a client.
std::optional<wire::Process> FindRankZero(const catalog::ModelView& view, uint64_t life) {
  const auto nodes = LocateRanks(view, life, [](int rank) { return rank == 0; });
  return nodes.empty() ? std::nullopt : std::optional(nodes.at(0));
}

catalog::Catalog::Change Aborting(const wire::Attempt& attempt, int world_size,
                                  const absl::Status& cause) {
  return [=](wire::Model& record) {
    catalog::Abort(record, attempt, world_size, cause);
    return absl::OkStatus();
  };
}

// Wraps `change` so that it drops old outcomes to make room. Otherwise a record at the catalog's
// size limit could never record an abort.
catalog::Catalog::Change InPlaceOfOldOutcomes(catalog::Catalog::Change change) {
  return [change = std::move(change)](wire::Model& record) {
    const size_t size_bytes = record.ByteSizeLong();
    RDMAD_RETURN_IF_ERROR(change(record));
    while (record.outcomes_size() > 1 && record.ByteSizeLong() >= size_bytes) {
      record.mutable_outcomes()->DeleteSubrange(0, 1);
    }
    return absl::OkStatus();
  };
}

}  // namespace

Push::Push(const Dependencies& deps, uint64_t id, PushSpec spec, std::string client,
           SealedParts& parts, parts::Demands& demands, Admit admit, Replies replies)
    : Activity(deps.pushes.mailbox()),
      deps_(deps),
      id_(id),
      spec_(std::move(spec)),
      client_(std::move(client)),
      parts_(parts),
      admit_(std::move(admit)),
      started_(Now()),
      stopwatch_(deps.monitor, absl::StrCat("push of rank ", claim_.rank)),
      begun_(std::move(replies.begun)),
      decided_(std::move(replies.decided)),
      finished_(std::move(replies.finished)),
      waiter_(*this, [this] { return DescribeOutcome(); }),
      deadline_(started_ + spec_.timeout) {
  if (claim_.rank == 0) following_ = parts_.Follow();
  deps_.planner.Send(&plan::Planner::GetPartIndex, spec_.layout, claim_.rank, claim_.world_size,
                     IfOk<plan::PartIndexRef>([this, &demands](plan::PartIndexRef index) {
                       index_ = std::move(index);
                       demand_ = demands.Find(spec_.model, index_);
                       Arrange();
                     }));
}

// ---- Getting a segment

// A push never fails for lack of an arrangement. An arrangement that comes too late serves the next
// push.
void Push::Arrange() {
  const std::optional<plan::ArrangementRef> known = demand_->BeginStep();
  if (!spec_.can_arrange) return FindMetadata();
  if (known) return ShareArrangement(*known);
  Offload(
      Work::kPlanning,
      [demand = demand_, workspace = deps_.workspace] { return demand->Arrange(workspace); },
      Then<plan::ArrangementRef>([this](const auto& made) {
        if (arrangement_patience_) ShareArrangement(made.value_or(nullptr));
      }));
  arrangement_patience_ = After(std::min(kArrangementPatience, spec_.timeout / 4),
                                [this] { ShareArrangement(nullptr); });
}

void Push::ShareArrangement(plan::ArrangementRef arrangement) {
  arrangement_patience_.reset();
  arrangement_ = std::move(arrangement);
  if (arrangement_ == nullptr) return FindMetadata();
  deps_.documents.Send(&plan::Documents::Add, arrangement_->document(),
                       IfOk<plan::DocumentRef>([this](plan::DocumentRef document) {
                         arrangement_document_ = std::move(document);
                         FindMetadata();
                       }));
}

void Push::FindMetadata() {
  if (spec_.metadata.empty()) return AwaitStore();
  deps_.documents.Send(&plan::Documents::Get, spec_.metadata, rpc::Peer(),
                       IfOk<plan::DocumentRef>([this](plan::DocumentRef metadata) {
                         metadata_ = std::move(metadata);
                         AwaitStore();
                       }));
}

void Push::AwaitStore() {
  if (!deps_.persist) return ReadCatalog();
  deadline_timer_ = At(deadline_, [this] {
    OnError(
        DeadlineExceeded("timed out on the store, which is %d versions behind or is still being "
                         "restored from; see `rdmactl status`",
                         kMaxUnwrittenVersions));
  });
  deps_.archive.Send(&archive::Archive::AdmitPush, spec_.model,
                     Then<void>([this](const absl::Status& admitted) {
                       admitted.ok() ? ReadCatalog() : OnError(admitted);
                     }));
}

void Push::ReadCatalog() {
  deps_.catalog.Send(&catalog::Catalog::Read, spec_.model,
                     IfOk<catalog::ModelView>(std::bind_front(&Push::OnView, this)));
}

// After a failure, admission depends on whether other ranks have begun to try again.
void Push::OnView(catalog::ModelView view) {
  const auto& outcomes = view.record->outcomes();
  if (claim_.world_size == 1 || !view.confirmed || outcomes.empty() ||
      outcomes.rbegin()->code() == 0 ||
      (known_failure_ && catalog::SameAttempt(*known_failure_, outcomes.rbegin()->attempt()))) {
    return SeekLife(std::move(view));
  }
  known_failure_ = outcomes.rbegin()->attempt();
  deps_.catalog.Send(&catalog::Catalog::ListSealedAttempts, spec_.model,
                     Then<std::vector<wire::Attempt>>([this](const auto& attempts) {
                       if (attempts.ok()) sealed_attempts_ = *attempts;
                       ReadCatalog();
                     }));
}

// Runs again whenever a ruling could not be acted on.
void Push::SeekLife(catalog::ModelView view) {
  if (!view.shut_out.ok()) return OnError(view.shut_out);
  deadline_timer_.Cancel();
  view_ = std::move(view);
  attempt_.reset();
  Ruling ruling = RuleOn(claim_, view_, runtime().Random() | 1U);
  // Until the catalog has settled, a trainer that is missing from it may still be alive.
  if (ruling.kind != Ruling::Kind::kJoin && !view_.members->settled) {
    const absl::Status& why = view_.catalog;
    return AwaitChange(deadline_, DeadlineExceeded("timed out on the catalog%s%s",
                                                   why.ok() ? "" : ": ", why.message()));
  }
  if (ruling.kind == Ruling::Kind::kDefer) {
    deferred_until_ = deferred_until_.value_or(std::min(deadline_, Now() + kSuccessionPatience));
    return AwaitChange(*deferred_until_, ruling.refusal);
  }
  if (ruling.spoiled) {
    deps_.catalog.Send(&catalog::Catalog::Update, spec_.model,
                       Aborting(*ruling.spoiled, claim_.world_size, ruling.refusal),
                       Now() + catalog::kSessionLifetime, Reply<catalog::ModelRecord>());
  }
  if (const absl::Status taken = TakeAttempt(std::move(ruling)); !taken.ok()) return OnError(taken);
  const auto go_on = [this] { extents_.home == nullptr ? Allocate() : OnSegmentReady(); };
  if (ruling_.kind == Ruling::Kind::kBegin) return go_on();
  // A rank that is new to the life waits until the rosters show it, so that later ranks can find
  // the life even if the earlier ranks have left.
  if (claim_.trainer.life() != attempt_->life() && view_.members->settled)
    return AwaitEnrolment(go_on);
  Enrol({});
  go_on();
}

void Push::AwaitChange(absl::Time until, absl::Status otherwise) {
  deadline_timer_ = At(until, [this, error = std::move(otherwise)] { OnError(error); });
  deps_.catalog.Send(&catalog::Catalog::NextChange, spec_.model, view_.serial,
                     IfOk<catalog::ModelView>(std::bind_front(&Push::OnView, this)));
}

absl::Status Push::TakeAttempt(Ruling ruling) {
  RDMAD_RETURN_IF_ERROR(ruling.refusal);
  RDMAD_ASSIGN_OR_RETURN(attempt_, admit_(spec_, ruling.life, view_, sealed_attempts_));
  ruling_ = std::move(ruling);
  ruled_serial_ = view_.serial;
  return absl::OkStatus();
}

// Memory is allocated after admission, so that a refused push evicts nothing. It is allocated
// before a new life begins, so that a push which does not fit fences nobody.
void Push::Allocate() {
  deps_.memory.Send(&memory::Memory::Allocate,
                    memory::Allocation{index_->size_bytes, Subject(), deadline_, spec_.session,
                                       static_cast<uint64_t>(spec_.session), spec_.gpu, spec_.model,
                                       parts::SizeOf(*index_, arrangement_.get()), spec_.session},
                    IfOk<memory::Lent>(std::bind_front(&Push::OnAllocated, this)));
}

void Push::OnAllocated(memory::Lent lent) {
  if (arrangement_ != nullptr && arrangement_->size_bytes() > lent.home->size_bytes())
    arrangement_.reset();
  const uint64_t gpu_bytes = parts::FindSeam(
      *index_, arrangement_.get(), lent.on_gpu == nullptr ? 0 : lent.on_gpu->size_bytes());
  extents_ = {std::move(lent.home), std::move(lent.on_gpu), gpu_bytes};
  const bool spills = gpu_bytes < parts::SizeOf(*index_, arrangement_.get());
  if (spills) host_staging_ = std::move(lent.host_staging);

  // Fault in the pages that the client is about to write. The write-back faults in the rest.
  const bool takes_pages = spills && (deps_.owns_pages || extents_.home->prefers_huge_pages());
  if (!takes_pages || extents_.home->populated(gpu_bytes)) return OnSegmentReady();
  Offload(
      Work::kBlocking, [home = extents_.home, gpu_bytes] { return home->Populate(gpu_bytes); },
      Then<void>(
          [this](const absl::Status& taken) { taken.ok() ? OnSegmentReady() : OnError(taken); }));
}

void Push::OnSegmentReady() {
  if (ruling_.kind == Ruling::Kind::kJoin || begun_.abandoned()) return Lend();
  if (view_.serial != ruled_serial_) return SeekLife(view_);
  // The roster comes first, so that no node sees the life without its trainer.
  AwaitEnrolment([this, revision = view_.record->revision()] { BeginLife(revision); });
}

void Push::AwaitEnrolment(std::function<void()> then) {
  deadline_timer_ =
      At(deadline_, [this] { OnError(DeadlineExceeded("timed out on the catalog")); });
  Enrol(Then<void>([this, next = std::move(then)](const absl::Status& enrolled) {
    deadline_timer_.Cancel();
    enrolled.ok() ? next() : ReadCatalog();
  }));
}

void Push::Enrol(Reply<void> reply) {
  catalog::Roster::Trainer trainer = {.last_push = *attempt_,
                                      .mortal = spec_.mortal,
                                      .sequence = view_.record->last_sequence() + 1};
  trainer.entry.set_life(attempt_->life());
  trainer.entry.set_process(claim_.trainer.process());
  trainer.entry.set_rank(claim_.rank);
  trainer.entry.set_client(client_);
  deps_.roster.Send(&catalog::Roster::AddTrainer, spec_.session, spec_.model, std::move(trainer),
                    std::move(reply));
}

void Push::BeginLife(uint64_t ruled_revision) {
  const catalog::Catalog::Change begin = [ruling = ruling_, ruled_revision](wire::Model& record) {
    if (record.revision() != ruled_revision &&
        catalog::FindLife(record, ruling.life.id()) == nullptr) {
      return Aborted("the model has changed since the ruling");
    }
    return catalog::BeginLife(record, ruling.life, ruling.replaced);
  };
  const auto on_answer = [this](const absl::StatusOr<catalog::ModelRecord>& before) {
    if (absl::IsAborted(before.status())) return ReadCatalog();
    if (!before.ok()) return OnError(before.status());
    LogNewLife(**before);
    Lend();
  };
  deps_.catalog.Send(&catalog::Catalog::Update, spec_.model, begin, deadline_,
                     Then<catalog::ModelRecord>(on_answer));
}

void Push::Lend() {
  // The client would never learn of the loan, and so never end it.
  if (begun_.abandoned()) return OnError(Aborted("the client stopped waiting"));
  Lap(metrics::Phase::kAllocate);
  state_ = State::kWriting;
  v1::BeginPushResponse response;
  response.set_push(id_);
  response.set_version(attempt_->version());
  response.set_run(attempt_->run());
  response.set_life(attempt_->life());
  response.set_segment(extents_.home->id());
  response.set_size_bytes(parts::SizeOf(*index_, arrangement_.get()));
  if (extents_.gpu_bytes > 0) {
    response.set_gpu_segment(extents_.on_gpu->id());
    response.set_gpu_bytes(extents_.gpu_bytes);
  }
  if (host_staging_) {
    response.set_host_staging(host_staging_->ToString());
    response.set_host_staging_is_planned(IsPlanned(*host_staging_));
  }
  if (const wire::Life* life = catalog::FindLife(*view_.record, attempt_->life());
      life != nullptr && life->commits() > 0) {
    deps_.memory.Send(&memory::Memory::PrepareSuccessor, extents_.home->id(), spec_.keep + 1);
  }
  if (arrangement_ != nullptr) response.set_arrangement(arrangement_document_->id);
  begun_(std::move(response));
}

// Only for failures before the segment is lent.
void Push::OnError(const absl::Status& error) {
  ForgetCallbacks();

  if (begun_.pending()) LogWarning("refused %s: %s", SubjectForLog(), error.message());
  begun_(WithContext(error, "cannot push " + Subject()));
  client_knows_ = true;
  state_ = State::kOver;
  extents_ = {};
  if (undecided() && claim_.world_size > 1) {
    // The other ranks may have begun a life meanwhile. Abort their attempt, so that they hear of
    // this.
    if (ruling_.kind == Ruling::Kind::kBegin) {
      const Ruling now = RuleOn(claim_, view_, attempt_->life());
      if (now.kind == Ruling::Kind::kJoin)
        attempt_ = catalog::NextAttempt(*view_.record, now.life, attempt_->version());
    }
    RequestAbort(WithContext(error, absl::StrCat("rank ", claim_.rank, " could not push")));
  } else {
    SetOutcome(error);
  }
  FinishIfOver();
}

// ---- The client

absl::Status Push::ShareMaxima(const v1::CutBoxes& batch) {
  RDMAD_RETURN_IF_ERROR(CheckMayExchange());
  if (exchange_ == nullptr) {
    wire::PoolMaxima caller;
    caller.set_name_space(spec_.model.name_space);
    caller.set_model(spec_.model.model);
    *caller.mutable_attempt() = *attempt_;
    caller.set_rank(claim_.rank);
    caller.set_push(id_);
    exchange_ = std::make_unique<MaximaExchange>(deps_, std::move(caller), claim_.world_size,
                                                 spec_.timeout, view_);
  }
  return exchange_->Share(batch);
}

void Push::WaitMaxima(uint32_t batch, absl::Duration wait, Reply<v1::WaitMaximaResponse> reply) {
  if (const absl::Status may = CheckMayExchange(); !may.ok()) return reply(may);
  if (exchange_ == nullptr) return reply(FailedPrecondition("that push has shared no maxima"));
  exchange_->Wait(batch, wait, std::move(reply));
}

absl::Status Push::CheckMayExchange() const {
  if (state_ != State::kWriting) return FailedPrecondition("that push has no segment on loan");
  return WithContext(outcome_.value_or(absl::OkStatus()), "cannot push " + Subject());
}

absl::Status Push::End(const v1::EndPushRequest& request) {
  if (state_ != State::kWriting) return FailedPrecondition("that push has no segment on loan");
  if (!request.checksums().empty() &&
      std::cmp_not_equal(request.checksums_size(), index_->offsets_bytes.size())) {
    return InvalidArgument("it has %d checksums; give one for each shard, or none",
                           request.checksums_size());
  }
  if (const size_t blocks = parts::CountBlocks(*index_, arrangement_.get());
      !request.block_checksums().empty() &&
      std::cmp_not_equal(request.block_checksums_size(), blocks)) {
    return InvalidArgument("it has %d checksums of blocks; give all %d, or none",
                           request.block_checksums_size(), blocks);
  }
  if (request.gpu_bytes() > extents_.gpu_bytes ||
      request.gpu_bytes() != parts::FindSeam(*index_, arrangement_.get(), request.gpu_bytes())) {
    return InvalidArgument("it has %d bytes on the GPU; give at most %d, up to a shard or a block",
                           request.gpu_bytes(), extents_.gpu_bytes);
  }
  for (const SegmentRef& segment : {extents_.home, extents_.on_gpu}) {
    if (segment != nullptr) deps_.memory.Send(&memory::Memory::RevokeWriter, segment->id());
  }
  if (request.withdraw()) {
    // Report a failure that is already decided. Otherwise the rank would push again, and wait in
    // vain for the others.
    absl::Status failure =
        WithContext(outcome_.value_or(absl::OkStatus()), "cannot push " + Subject());
    Withdraw();
    return failure;
  }
  state_ = State::kOver;
  if (!request.error().empty()) {
    client_knows_ = true;
    RequestAbort(Aborted("rank %d gave up: %s", claim_.rank, request.error()));
  } else if (undecided()) {
    Seal(request);
  }
  extents_ = {};
  FinishIfOver();
  return absl::OkStatus();
}

void Push::Seal(const v1::EndPushRequest& request) {
  const auto list = [](const auto& words) {
    return std::vector<uint64_t>(words.begin(), words.end());
  };
  Lap(metrics::Phase::kSnapshot);
  state_ = State::kSealed;
  extents_.gpu_bytes = request.gpu_bytes();
  if (extents_.gpu_bytes == 0) extents_.on_gpu.reset();
  const auto buffer = std::make_shared<memory::Buffer>(extents_, deps_.gpus);
  buffer->MarkOnlyOnGpu(0, extents_.gpu_bytes);
  if (extents_.on_gpu != nullptr) deps_.memory.Send(&memory::Memory::Cache, buffer);
  deps_.versions.Send(
      &parts::Versions::AddPart,
      std::make_shared<const parts::Part>(parts::Part{
          id_, spec_.model, attempt_->version(), index_, arrangement_, buffer, metadata_, demand_,
          list(request.checksums()), list(request.block_checksums())}));
  sealed_.set_id(id_);
  *sealed_.mutable_attempt() = *attempt_;
  sealed_.set_rank(claim_.rank);
  sealed_.set_world_size(claim_.world_size);
  *sealed_.mutable_holder() = deps_.self;
  sealed_.set_layout(index_->layout->document->id);
  sealed_.set_metadata(spec_.metadata);
  sealed_.set_keep(spec_.keep);
  sealed_.set_fp8_asked(request.fp8_asked());
  sealed_.set_fp8_made(request.fp8_made());
  ranks_ = parts_.Track(*attempt_, claim_.rank, claim_.world_size);
  follow_timer_ =
      After(std::min(kCommitPatience, spec_.timeout / 4), [this] { following_ = parts_.Follow(); });
  first_node_ = FindRankZero(view_, attempt_->life());
  announced_ = true;
  Announce();
  deadline_ = Now() + spec_.timeout;
  deadline_timer_ = At(deadline_, [this] {
    RequestAbort(
        DeadlineExceeded("timed out after %s %s", FormatSeconds(spec_.timeout), ExplainWait()));
  });
  Review();
}

// Ends the push without aborting the version. The catalog has not heard of this part.
void Push::Withdraw() {
  ForgetCallbacks();
  exchange_.reset();
  state_ = State::kOver;
  outcome_ = Aborted("it was withdrawn");
  client_knows_ = true;
  extents_ = {};
  FinishIfOver();
}

void Push::WithdrawIfAbandoned() {
  if (state_ == State::kPreparing && begun_.abandoned()) Withdraw();
}

void Push::Wait(absl::Duration wait, Reply<v1::WaitCommitResponse> reply) {
  waiter_.Park(wait, std::move(reply));
  FinishIfOver();
}

void Push::OnClientGone() {
  const absl::Status gone =
      Aborted("rank %d (%s on node %s) died or disconnected before the commit", claim_.rank,
              client_, Quote(deps_.self.node()));
  if (state_ == State::kPreparing) return OnError(gone);
  if (state_ == State::kWriting) state_ = State::kOver;
  client_knows_ = true;
  extents_ = {};
  RequestAbort(gone);
  FinishIfOver();
}

// ---- The catalog

void Push::Announce() {
  if (announced_) deps_.catalog.Send(&catalog::Catalog::Announce, spec_.model, sealed_);
}

void Push::Unannounce() {
  if (std::exchange(announced_, false))
    deps_.catalog.Send(&catalog::Catalog::Withdraw, spec_.model, id_);
}

void Push::OnModelChanged(const catalog::ModelView& view) {
  view_ = view;
  Review();
  if (exchange_ != nullptr) exchange_->OnViewChanged(view_);
}

void Push::OnMembersChanged(const catalog::MembersRef& members) {
  view_.members = members;
  if (state_ == State::kSealed) Review();
  if (exchange_ != nullptr) exchange_->OnViewChanged(view_);
}

void Push::Review() {
  // A push whose life has yet to begin gets a fresh ruling instead.
  if (!undecided() || (state_ == State::kPreparing && ruling_.kind == Ruling::Kind::kBegin)) return;
  if (std::optional<absl::Status> outcome = catalog::OutcomeOf(*view_.record, *attempt_)) {
    return Decide(*std::move(outcome));
  }
  if (state_ != State::kSealed || aborting_) return;
  if (!ranks_->fault.ok()) return RequestAbort(ranks_->fault);
  // Until this node has heard of the parts, SealedParts cannot notice that rank 0's node has left,
  // and nobody else would abort.
  if (first_node_ && !ranks_->seen.contains(claim_.rank) &&
      parts_.members().HasLeft(*first_node_)) {
    return RequestAbort(HolderLeft(*first_node_, 0));
  }
  // Wait for the catalog to settle: parts return to a restarted catalog in any order, but versions
  // must commit in order.
  const bool complete = parts_.members().settled && ranks_->complete();
  // If two processes claim rank 0, the other's part may appear first. Only its own push may commit
  // it.
  if (complete && ranks_->present.begin()->second->id() == id_ && !committing_) StartCommit();
}

void Push::StartCommit() {
  const catalog::Members& members = parts_.members();
  CompleteVersion complete = {.model = spec_.model,
                              .deadline = deadline_,
                              .own_address = members.Find(deps_.self)->address()};
  for (const auto& [rank, part] : ranks_->present) {
    const bool here = deps_.IsSelf(part->holder());
    complete.ranks.push_back(
        {part, here ? rpc::Peer() : rpc::Peer::Of(*members.Find(part->holder()))});
  }
  committing_ = true;
  deps_.committer.Send(&Committer::Commit, std::move(complete),
                       Then<void>([this](const absl::Status& result) {
                         if (absl::IsInvalidArgument(result)) return RequestAbort(result);
                         if (result.ok()) return;
                         committing_ = false;  // The committer restarted.
                         Review();
                       }));
}

void Push::RequestAbort(const absl::Status& cause) {
  if (!undecided() || std::exchange(aborting_, true)) return;
  deps_.catalog.Send(
      &catalog::Catalog::Update, spec_.model, Aborting(*attempt_, claim_.world_size, cause),
      Now() + catalog::kSessionLifetime,
      Then<catalog::ModelRecord>([this, cause](const absl::StatusOr<catalog::ModelRecord>& before) {
        if (absl::IsInvalidArgument(before.status())) {
          deps_.catalog.Send(&catalog::Catalog::Update, spec_.model,
                             InPlaceOfOldOutcomes(Aborting(*attempt_, claim_.world_size, cause)),
                             Now() + catalog::kSessionLifetime, Reply<catalog::ModelRecord>());
        }
        retry_timer_ = After(kPushRetryInterval, [this, cause] {
          aborting_ = false;
          RequestAbort(cause);
        });
      }));
}

void Push::Decide(absl::Status outcome) {
  if (outcome.ok()) {
    const wire::Version* version =
        catalog::FindVersion(*view_.record, attempt_->version(), attempt_->run()).value_or(nullptr);
    const auto is_ours = [this](const wire::Version::Part& part) { return part.id() == id_; };
    if (state_ != State::kSealed ||
        (version != nullptr && std::ranges::none_of(version->parts(), is_ours))) {
      outcome = AlreadyExists("other processes committed it first; give each its own rank");
    } else if (deps_.persist && !view_.record->versions().empty()) {
      Persist(version != nullptr ? *version : *view_.record->versions().rbegin());
    }
  }
  SetOutcome(outcome);
  if (state_ == State::kPreparing) return OnError(outcome);
  if (!persisting_) deadline_timer_.Cancel();
  Unannounce();
  if (committing_) deps_.committer.Send(&Committer::Finish, spec_.model, id_);
  if (state_ == State::kSealed) {
    deps_.versions.Send(outcome.ok() ? &parts::Versions::MarkCommitted : &parts::Versions::DropPart,
                        id_);
    state_ = State::kOver;
    ranks_.reset();
  }
  LogOutcome();
  FinishIfOver();
}

void Push::SetOutcome(const absl::Status& outcome) {
  if (!outcome_)
    deps_.monitor.Send(&metrics::Monitor::OnEnded, outcome.ok() ? metrics::Ending::kPushCommitted
                                                                : metrics::Ending::kPushFailed);
  if (!outcome_ && state_ == State::kSealed) Lap(metrics::Phase::kCommit);
  outcome_ = outcome;
  follow_timer_.Cancel();
  following_.reset();
  if (exchange_ != nullptr) std::exchange(exchange_, nullptr)->Fail(CheckMayExchange());
}

void Push::Persist(const wire::Version& version) {
  persisting_ = true;
  deadline_timer_ = At(deadline_, [this] {
    OnPersisted(DeadlineExceeded("that has not finished after %s", FormatSeconds(spec_.timeout)));
  });
  deps_.archive.Send(&archive::Archive::Persist, spec_.model, version,
                     Then<void>(std::bind_front(&Push::OnPersisted, this)));
}

void Push::OnPersisted(const absl::Status& result) {
  if (!std::exchange(persisting_, false)) return;
  Lap(metrics::Phase::kPersist);
  persisted_ = result;
  FinishIfOver();
}

void Push::FinishIfOver() {
  if (!outcome_ || state_ != State::kOver || persisting_) return;
  decided_(absl::OkStatus());
  if (waiter_.Answer() || client_knows_) finished_(absl::OkStatus());
}

// ---- Reporting

void Push::Lap(metrics::Phase phase) {
  stopwatch_.Lap({spec_.model, attempt_->run(), attempt_->version()}, phase, index_->size_bytes);
}

std::string Push::Subject() const {
  const std::optional<uint64_t> version = attempt_ ? attempt_->version() : claim_.version;
  const std::string what = version ? catalog::DescribeVersion(spec_.model, *version)
                                   : "model " + Quote(spec_.model.model);
  return claim_.world_size == 1 ? what : absl::StrCat("rank ", claim_.rank, " of ", what);
}

std::string Push::ExplainWait() const {
  if (persisting_) return "waiting for the store";
  if (state_ != State::kSealed) return "waiting for this rank's shards";
  if (following_ == nullptr) return "waiting for the other ranks";
  if (!ranks_->seen.contains(claim_.rank) || !view_.members->settled) {
    return "waiting for the catalog";
  }
  std::vector<int> missing;
  for (int rank = 0; rank < claim_.world_size; ++rank) {
    if (!ranks_->seen.contains(rank)) missing.push_back(rank);
  }
  if (!missing.empty()) {
    return absl::StrCat("waiting for ", FormatRanks(missing), " of ", claim_.world_size, " to push",
                        ranks_->stranger);
  }
  return absl::StrCat("waiting for node ", Quote(ranks_->seen.at(0).node()), " to commit");
}

v1::WaitCommitResponse Push::DescribeOutcome() const {
  v1::WaitCommitResponse response;
  if (!outcome_ || state_ != State::kOver || persisting_) {
    response.set_pending(ExplainWait());
  } else if (!persisted_.ok()) {
    SetFailure(
        {persisted_.code(), absl::StrCat(catalog::DescribeVersion(spec_.model, attempt_->version()),
                                         " committed, and can be pulled, but is not in the store: ",
                                         Finding::Of(persisted_).ToString())},
        *response.mutable_failure());
  } else if (outcome_->ok()) {
    response.set_committed(true);
  } else {
    const std::string version =
        attempt_ ? catalog::DescribeVersion(spec_.model, attempt_->version()) : "it";
    SetFailure(WithContext(*outcome_, version + " did not commit"), *response.mutable_failure());
  }
  return response;
}

void Push::Report(metrics::StatusReport& report) const {
  if (!attempt_ || (state_ == State::kOver && !persisting_)) return;
  constexpr std::array kPhaseOfState = {metrics::Phase::kAllocate, metrics::Phase::kSnapshot,
                                        metrics::Phase::kCommit, metrics::Phase::kPersist};
  metrics::StatusReport::Transfer& transfer = metrics::AddTransfer(
      report, "push", spec_.model, attempt_->version(), client_, Now() - started_);
  transfer.set_phase(metrics::NameOf(kPhaseOfState.at(static_cast<size_t>(state_))));
  transfer.set_total_bytes(index_->size_bytes);
  transfer.set_done_bytes(state_ >= State::kSealed ? index_->size_bytes : 0);

  if (state_ != State::kWriting) return;
  metrics::StatusReport::Lease& loan = *report.add_leases();
  loan.set_holder(client_);
  loan.set_purpose("pushing " + Subject());
  loan.set_age_seconds(absl::ToDoubleSeconds(Now() - started_));
  loan.set_overdue(Now() > deadline_);
}

}  // namespace rdmad::push
