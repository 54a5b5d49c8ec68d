#include "tests/sim/scale/weight_sync.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "daemon/api/local_api.h"
#include "daemon/plan/documents.h"
#include "tests/sim/scale/stamps.h"
#include "tests/support/daemon_names.h"

namespace rdmad::test {
namespace {

constexpr const char* kModel = "policy";
constexpr double kTimeoutSeconds = 120;

double Seconds(Timeline::Nanos time) { return static_cast<double>(time) / 1e9; }

// The node has it for as long as the caller does.
ContentId Upload(const NodeHandle& node, const DocumentRef& document) {
  node.documents.Send(&Documents::Add, document, Reply<DocumentRef>());
  return document->id;
}

}  // namespace

template <typename Response, typename Request, typename Handler>
void WeightSync::Ask(const NodeHandle& node, const Request& request, Handler on_answer) {
  ++unanswered_;
  Serve(node, request, Reply<Response>([this, on_answer](const absl::StatusOr<Response>& response) {
          --unanswered_;
          response.ok() ? on_answer(*response) : failure_.Update(response.status());
        }));
}

void WeightSync::Await() {
  datacentre_.timeline().RunUntil([this] { return unanswered_ == 0 || !failure_.ok(); },
                                  absl::Seconds(2 * kTimeoutSeconds));
  if (!failure_.ok()) throw std::runtime_error(failure_.ToString());
}

WeightSync::WeightSync(const MoeJob& job, const Hardware& hardware)
    : job_(job),
      bounds_(Bounds::Of(job, hardware)),
      trainer_nodes_(job.trainers / kRanksOfNode),
      nodes_(trainer_nodes_ + (job.readers / kRanksOfNode)),
      workers_(hardware.workers),
      datacentre_(hardware, nodes_) {
  for (int node = 1; node < trainer_nodes_ && job.scheme == MoeJob::Scheme::kFsdpToTp; ++node) {
    datacentre_.SharePlans(node, 0);
  }
  const int nodes_of_replica = std::max(job.ranks_of_replica / kRanksOfNode, 1);
  for (int node = nodes_of_replica; trainer_nodes_ + node < nodes_; ++node) {
    datacentre_.SharePlans(trainer_nodes_ + node, trainer_nodes_ + (node % nodes_of_replica));
  }

  for (int rank = 0; rank < job.trainers; ++rank) trainers_.push_back(NewRank(rank / kRanksOfNode));
  for (int rank = 0; rank < job.readers; ++rank) {
    if (rank < job.ranks_of_replica) {
      wants_.push_back(std::make_shared<Document>(job.model.Serialise(job.Reader(rank))));
    }
    Rank& reader = readers_.emplace_back(NewRank(trainer_nodes_ + (rank / kRanksOfNode)));
    reader.layout = Upload(*reader.node, wants_[rank % job.ranks_of_replica]);
    reader.wanted_bytes = job.model.CountBytes(job.Reader(rank));
  }
}

WeightSync::Rank WeightSync::NewRank(int node) {
  Rank rank = {&datacentre_.node(node), datacentre_.timeline().Random()};
  OpenSession(*rank.node, {SessionId{rank.session}, "a simulated rank"});
  return rank;
}

WeightSync::Step WeightSync::RunStep() {
  ++version_;
  ForgetStamps();
  BeginPushes();
  BeginStages();
  datacentre_.timeline().RunFor(absl::Milliseconds(100));  // Until the readers are waiting.
  for (int node = 0; node < nodes_; ++node) datacentre_.TakeUsage(node);
  Step step;
  Transfer(step);
  Audit(step);
  Release();
  return step;
}

// One by one, since at first each has a large layout to be parsed.
void WeightSync::BeginPushes() {
  for (int rank = 0; rank < job_.trainers; ++rank) {
    Rank& trainer = trainers_[rank];
    DocumentRef layout;
    if (trainer.layout.empty()) {
      layout = std::make_shared<Document>(job_.model.Serialise(job_.Trainer(rank)));
      trainer.layout = Upload(*trainer.node, layout);
      if (job_.scheme == MoeJob::Scheme::kExpertParallel) {
        trainer.checksums =
            static_cast<int>(std::ranges::count_if(job_.model.tensors(), [&](const auto& tensor) {
              return job_.Trainer(rank)(tensor).has_value();
            }));
      }
    }
    v1::BeginPushRequest request;
    request.set_session(trainer.session);
    request.mutable_name()->set_model(kModel);
    request.set_version(version_);
    request.set_rank(rank);
    request.set_world_size(job_.trainers);
    request.set_layout(trainer.layout);
    request.set_timeout_seconds(kTimeoutSeconds);
    Ask<v1::BeginPushResponse>(*trainer.node, request,
                               [&trainer](const auto& loan) { trainer.request = loan.push(); });
    Await();
  }
}

void WeightSync::BeginStages() {
  for (Rank& reader : readers_) {
    v1::StageRequest request;
    request.set_session(reader.session);
    request.mutable_query()->mutable_name()->set_model(kModel);
    request.mutable_query()->set_version(version_);
    request.mutable_query()->set_timeout_seconds(kTimeoutSeconds);
    request.set_layout(reader.layout);
    Ask<v1::StageResponse>(*reader.node, request,
                           [&reader](const auto& begun) { reader.request = begun.stage(); });
  }
  Await();
}

void WeightSync::Transfer(Step& step) {
  const auto elapsed = [this, start = datacentre_.timeline().now()] {
    return Seconds(datacentre_.timeline().now() - start);
  };
  for (const Rank& trainer : trainers_) {
    v1::EndPushRequest seal;
    seal.set_session(trainer.session);
    seal.set_push(trainer.request);
    seal.mutable_checksums()->Resize(trainer.checksums, 0);
    Ask<v1::EndPushResponse>(*trainer.node, seal, [](const auto&) {});
    v1::WaitCommitRequest wait;
    wait.set_session(trainer.session);
    wait.set_push(trainer.request);
    wait.set_wait_seconds(2 * kTimeoutSeconds);
    Ask<v1::WaitCommitResponse>(*trainer.node, wait, [this, &step, elapsed](const auto& outcome) {
      step.commit_seconds = elapsed();
      if (!outcome.committed()) failure_.Update(Internal("%s", outcome.DebugString()));
    });
  }
  for (const Rank& reader : readers_) {
    v1::WaitStagedRequest wait;
    wait.set_session(reader.session);
    wait.set_stage(reader.request);
    wait.set_wait_seconds(2 * kTimeoutSeconds);
    const auto on_staged = [this, &step, &reader, elapsed](const v1::WaitStagedResponse& outcome) {
      step.seconds = elapsed();
      uint64_t bytes = 0;
      for (const auto& [transport, part] : outcome.staged().bytes_by_transport()) bytes += part;
      if (bytes == reader.wanted_bytes) return;
      failure_.Update(Internal("a reader got %d of %d bytes. %s", bytes, reader.wanted_bytes,
                               outcome.failure().message()));
    };
    Ask<v1::WaitStagedResponse>(*reader.node, wait, on_staged);
  }
  Await();
}

void WeightSync::Audit(Step& step) {
  for (int node = 0; node < nodes_; ++node) {
    const Datacentre::Usage usage = datacentre_.TakeUsage(node);
    step.control_seconds = std::max(step.control_seconds, absl::ToDoubleSeconds(usage.control));
    step.worker_seconds = std::max(step.worker_seconds, Seconds(usage.workers) / workers_);
    step.sent_bytes = std::max(step.sent_bytes, usage.sent_bytes);
    step.received_bytes = std::max(step.received_bytes, usage.received_bytes);
    if (node >= trainer_nodes_ &&
        usage.received_bytes < bounds_.wanted_bytes[node - trainer_nodes_]) {
      failure_.Update(Internal("node %d staged bytes that never reached it", node));
    }
    Ask<v1::GetStatusResponse>(
        datacentre_.node(node), v1::GetStatusRequest(), [this, node](const auto& status) {
          if (status.checksum_failures() == 0) return;
          failure_.Update(DataLoss("node %d read pieces that were not there", node));
        });
  }
  Await();
}

void WeightSync::Release() {
  for (const Rank& reader : readers_) {
    v1::ReleaseRequest request;
    request.set_session(reader.session);
    request.set_stage(reader.request);
    request.set_installed(true);
    Ask<v1::ReleaseResponse>(*reader.node, request, [](const auto&) {});
  }
  Await();
  datacentre_.timeline().RunFor(absl::Seconds(1));
}

}  // namespace rdmad::test
