#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "client/session/history.h"
#include "client/session/mapped_segment.h"
#include "client/tensors/local_shards.h"
#include "common/descriptor_message.h"
#include "common/mapping.h"
#include "daemon/catalog/model_record.h"
#include "tests/sim/sim_cluster.h"
#include "tests/support/daemon_names.h"
#include "tests/support/rank_weights.h"

namespace rdmad::test {

v1::ModelName NameOf(const ModelKey& model);

// What a process's clients share.
struct SimProcess {
  explicit SimProcess(SimCluster& cluster, std::string of_job = "", uint32_t of_uid = 0)
      : history(cluster.runtime.Random()), job(std::move(of_job)), uid(of_uid) {}

  session::ProcessHistory history;
  std::string job;
  uint32_t uid;
};

// A client of one life of a simulated node. It speaks the real API and maps real segments. Each
// step is a call of its own, so that a test can put faults between them. Destroying it is a death.
class SimClient {
 public:
  // This one keeps no history, as a program that uses the API directly need not.
  SimClient(SimCluster& cluster, const std::string& node, const ModelKey& model = {"", kSimModel});
  // This one does, as the library's.
  SimClient(SimCluster& cluster, const std::string& node, SimProcess& process);
  SimClient(const SimClient&) = delete;
  SimClient& operator=(const SimClient&) = delete;
  ~SimClient() { CloseSession(*node_, session_); }

  // Goes on with the node's new life, if it has one. Returns whether the node is running.
  bool Reconnect();
  // From now on its weights count as being on that GPU of its node.
  void UseGpu(int ordinal);

  // After this, its end is no death.
  void Leave();
  // Ends, and goes on as a new client of the same process.
  void StartOver();

  // Borrows a segment and fills it.
  absl::StatusOr<uint64_t> BeginPush(const RankWeights& weights, const PushOptions& options);
  absl::Status ShareMaxima(uint64_t push, const v1::CutBoxes& batch);
  absl::StatusOr<std::vector<uint32_t>> WaitMaxima(uint64_t push, uint32_t batch);
  absl::Status Seal(uint64_t push) { return SealAndList(push).status(); }
  // Also returns the earlier pushes that are decided.
  absl::StatusOr<std::vector<uint64_t>> SealAndList(uint64_t push);
  absl::StatusOr<uint64_t> Push(const RankWeights& weights, const PushOptions& options);
  absl::Status WaitCommitted(uint64_t push);
  absl::Status PushAndCommit(const RankWeights& weights, const PushOptions& options);

  // Overwrites the last push's segment, if the daemon still lets it. Returns whether it did.
  bool Scribble();

  absl::StatusOr<uint64_t> Stage(const RankWeights& into, const PullOptions& options = {});
  absl::StatusOr<v1::Staged> WaitStaged(uint64_t stage);
  absl::Status Install(const v1::Staged& staged, const RankWeights& into);
  void Release(uint64_t stage, bool installed = false);
  absl::StatusOr<v1::Staged> Finish(uint64_t stage, const RankWeights& into);
  absl::StatusOr<v1::Staged> Pull(const RankWeights& into, const PullOptions& options = {});

  absl::StatusOr<uint64_t> Subscribe(const RankWeights& into, const SubscribeOptions& options);
  // Returns the stage on offer, or DEADLINE_EXCEEDED with the reason why there is none.
  absl::StatusOr<uint64_t> NextUpdate(uint64_t subscription, absl::Duration wait);

  absl::StatusOr<uint64_t> Pin(const PullOptions& options);
  absl::Status WaitInstalled(uint64_t version, const WaitInstalledOptions& options);

  // A segment that is on loan, writable as it never is for a real client.
  absl::StatusOr<Mapping> MapToDamage(uint64_t segment);

  // Of the last push.
  bool was_arranged() const { return was_arranged_; }
  uint64_t pushed_segment() const { return pushed_segment_; }

  // Of the last push or install.
  uint64_t gpu_bytes() const { return gpu_bytes_; }

  // The library does both, and a program that uses the API directly need do neither.
  bool arranges = true;
  bool hashes = true;

 private:
  void Connect();
  absl::Status Download(const std::string& id, google::protobuf::Message& document);
  v1::VersionQuery Query(const PullOptions& options) const;
  absl::StatusOr<std::string> UploadLayout(const RankWeights& weights);
  absl::StatusOr<std::vector<tensors::LocalShard>> Check(const RankWeights& weights) const;
  absl::StatusOr<DescriptorMessage> Open(uint64_t segment, Access access);
  absl::StatusOr<session::MappingRef> MapSegment(uint64_t segment, Access access);
  absl::StatusOr<Mapping> Map(uint64_t segment, Access access);

  template <typename Request>
  void NameGpu(Request& request) const {
    const tensors::Home home = {gpu_.get()};
    request.set_gpu(home.uuid());
    home.TellOfGpu(request);
  }

  template <typename Response, typename Request>
  absl::StatusOr<Response> Call(Request request) {
    request.set_session(static_cast<uint64_t>(session_));
    return cluster_.Call<Response>(*node_, request);
  }

  SimCluster& cluster_;
  const NodeHandle* node_;
  SessionId session_ = {};
  const v1::ModelName name_;
  SimProcess* process_ = nullptr;
  std::optional<session::ModelHistory> history_;
  std::shared_ptr<Gpu> gpu_;
  uint64_t gpu_bytes_ = 0;
  uint64_t pushed_segment_ = 0;
  bool was_arranged_ = false;
  std::map<uint64_t, v1::EndPushRequest> seals_;  // By push.
};

// A process with one client.
struct SimProgram {
  SimProgram(SimCluster& cluster, const std::string& node, const std::string& job = "",
             uint32_t uid = 0)
      : process(cluster, job, uid), client(cluster, node, process) {}

  SimProcess process;
  SimClient client;
};

}  // namespace rdmad::test
