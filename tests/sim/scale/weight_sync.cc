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
constexpr absl::Duration kTrainingTime = absl::Seconds(15);  // Between steps.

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
          Threads::Charge(absl::ToInt64Nanoseconds(datacentre_.hardware().call_cost));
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

  for (int rank = 0; rank < job.trainers; ++rank)
    trainers_.push_back(NewRank(rank / kRanksOfNode, rank));
  for (int rank = 0; rank < job.readers; ++rank) {
    if (rank < job.ranks_of_replica) {
      wants_.push_back(std::make_shared<Document>(job.model.Serialise(job.Reader(rank))));
    }
    Rank& reader = readers_.emplace_back(NewRank(trainer_nodes_ + (rank / kRanksOfNode), rank));
    reader.layout = Upload(*reader.node, wants_[rank % job.ranks_of_replica]);
    reader.wanted_bytes = job.model.CountBytes(job.Reader(rank));
  }
}

WeightSync::Rank WeightSync::NewRank(int node, int number) {
  Rank rank = {&datacentre_.node(node), datacentre_.timeline().Random()};
  if (const int gpus = datacentre_.hardware().gpus; gpus > 0) {
    rank.gpu = absl::StrCat("GPU-node", node, "-", number % gpus);
  }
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
  for (int node = 0; node < nodes_; ++node) CountGpuWaits(node, datacentre_.TakeUsage(node), step);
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
    }
    v1::BeginPushRequest request;
    request.set_session(trainer.session);
    request.mutable_name()->set_model(kModel);
    request.set_version(version_);
    request.set_rank(rank);
    request.set_world_size(job_.trainers);
    request.set_layout(trainer.layout);
    request.set_timeout_seconds(kTimeoutSeconds);
    request.set_can_arrange(true);
    request.set_gpu(trainer.gpu);
    v1::BeginPushResponse loan;
    Ask<v1::BeginPushResponse>(*trainer.node, request, [&](const auto& answer) { loan = answer; });
    Await();
    trainer.request = loan.push();
    trainer.seal.Clear();
    trainer.seal.set_session(trainer.session);
    trainer.seal.set_push(loan.push());
    trainer.seal.set_gpu_bytes(loan.gpu_bytes());
    if (!loan.host_staging().empty()) throw std::runtime_error(loan.host_staging());
    HashBlocks(rank, loan);
  }
}

// As a snapshot does while it copies.
void WeightSync::HashBlocks(int rank, const v1::BeginPushResponse& loan) {
  Rank& trainer = trainers_[rank];
  std::vector<DType> dtypes;  // By shard.
  for (const MoeModel::Tensor& tensor : job_.model.tensors()) {
    if (job_.Trainer(rank)(tensor)) dtypes.push_back(tensor.dtype);
  }
  if (job_.scheme == MoeJob::Scheme::kExpertParallel) {  // Its ranks have replicas.
    while (std::cmp_less(trainer.seal.checksums_size(), dtypes.size()))
      trainer.seal.add_checksums(0);
  }
  if (loan.arrangement().empty()) return;

  v1::Arrangement arrangement;
  ++unanswered_;
  trainer.node->documents.Send(&Documents::Get, loan.arrangement(), Peer(),
                               Reply<DocumentRef>([&](const absl::StatusOr<DocumentRef>& found) {
                                 --unanswered_;
                                 arrangement.ParseFromString(found.value()->bytes);
                               }));
  Await();
  uint64_t end = 0;
  for (const v1::Arrangement::Block& block : arrangement.blocks()) {
    const uint64_t start = RoundUp(end, kShardAlignmentBytes);
    for (const v1::Arrangement::Series& series : block.series()) {
      const Box box = rdmad::ReadBox(series.box());
      for (const uint32_t shard : series.shards()) {
        end = RoundUp(end, kShardAlignmentBytes) + ByteCount(dtypes[shard], box);
      }
    }
    trainer.seal.add_block_checksums(FirstStampOf(
        loan.gpu_bytes() > 0 ? loan.gpu_segment() : loan.segment(), start, end - start));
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
    request.set_gpu(reader.gpu);
    Ask<v1::StageResponse>(*reader.node, request,
                           [&reader](const auto& begun) { reader.request = begun.stage(); });
  }
  Await();
}

void WeightSync::Transfer(Step& step) {
  const auto elapsed = [this, start = datacentre_.timeline().now()] {
    return Seconds(Threads::Clock(datacentre_.timeline()) - start);
  };
  for (const Rank& trainer : trainers_) {
    Ask<v1::EndPushResponse>(*trainer.node, trainer.seal, [](const auto&) {});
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
    CountGpuWaits(node, usage, step);
    double& control_seconds = node == 0 ? step.catalog_seconds : step.control_seconds;
    control_seconds = std::max(control_seconds, Seconds(usage.control));
    step.engine_seconds = std::max(step.engine_seconds, Seconds(usage.ports));
    step.worker_seconds = std::max(step.worker_seconds, Seconds(usage.workers) / workers_);
    step.port_bytes = std::max(step.port_bytes, usage.port_bytes);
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

void WeightSync::CountGpuWaits(int node, const Datacentre::Usage& usage, Step& step) const {
  const bool is_holder = node < trainer_nodes_;
  (is_holder ? step.holder_gpu_waits : step.reader_gpu_waits) +=
      static_cast<double>(usage.gpu_waits) / (is_holder ? job_.trainers : job_.readers);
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
  datacentre_.timeline().RunFor(kTrainingTime);
}

}  // namespace rdmad::test
