// Messages to a running node: no actor may fail over one (ALONE).
#include <array>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "client/tensors/local_shards.h"
#include "common/check.h"
#include "daemon/api/peer_api.h"
#include "daemon/catalog/etcd_store.h"
#include "daemon/plan/document.h"
#include "daemon/wire/etcd.pb.h"
#include "tests/fuzz/targets.h"
#include "tests/sim/sim_client.h"
#include "tests/support/daemon_names.h"

namespace rdmad::test {
namespace {

constexpr absl::Duration kTimeout = absl::Seconds(2);

// The same every time, so that the IDs in recorded messages mean something when they come again.
class Stagehand {
 public:
  Stagehand() {
    cluster.defaults.host_memory_bytes = 16 * kMiB;
    cluster.Start("a");
  }

  void Sync(uint64_t version) {
    SimClient trainer(cluster, "catalog");
    trainer.Push(RankWeights(SmallModel(4)), {.version = version, .timeout = kTimeout})
        .IgnoreError();
    SimClient(cluster, "a")
        .Pull(RankWeights(SmallModel(4, 1), 1, 2), {.version = version, .timeout = kTimeout})
        .IgnoreError();
  }

  void RequireNoFailure() {
    cluster.runtime.RunFor(absl::Milliseconds(300));
    for (const std::string& node : cluster.ListRunning()) {
      const StatusReport status = cluster.Status(node);
      for (const StatusReport::Actor& actor : status.actors()) RDMAD_CHECK(actor.restarts() == 0);
    }
  }

  SimCluster cluster{1};
};

void CallAsPeer(const std::string& bytes) {
  wire::Request request;
  if (!request.ParseFromString(bytes)) return;
  Stagehand hand;
  hand.Sync(1);
  for (const char* node : {"catalog", "a"}) ServePeer(hand.cluster.node(node), request, {});
  hand.Sync(2);
  hand.RequireNoFailure();
}

std::vector<std::string> RequestSeeds() {
  std::vector<std::string> seeds;
  Stagehand hand;
  hand.cluster.network.tamper = [&](const wire::Request& request, wire::Response&) {
    seeds.push_back(request.SerializeAsString());
  };
  hand.Sync(1);
  return seeds;
}

// The first byte says which response to replace.
void AnswerAsPeer(const std::string& input) {
  wire::Response forged;
  if (input.empty() || !forged.ParseFromString(input.substr(1))) return;
  Stagehand hand;
  hand.cluster.network.tamper = [&, count = 0](const auto&, wire::Response& response) mutable {
    if (count++ == static_cast<uint8_t>(input[0])) response = forged;
  };
  hand.Sync(1);
  hand.RequireNoFailure();
}

std::vector<std::string> ResponseSeeds() {
  std::vector<std::string> seeds;
  Stagehand hand;
  hand.cluster.network.tamper = [&](const wire::Request&, wire::Response& response) {
    seeds.push_back(static_cast<char>(seeds.size()) + response.SerializeAsString());
  };
  hand.Sync(1);
  return seeds;
}

constexpr uint64_t kSession = 1;

template <typename Request, typename Response>
void Try(const NodeHandle& node, const std::string& bytes) {
  Request request;
  if (request.ParseFromString(bytes)) Serve(node, request, Reply<Response>());
}

// Every method gets the same bytes.
void CallAsClient(const std::string& bytes) {
  Stagehand hand;
  hand.Sync(1);
  const NodeHandle& node = hand.cluster.node("a");
  OpenSession(node, {SessionId{kSession}, "a fuzzer"});
  Try<v1::UploadRequest, v1::UploadResponse>(node, bytes);
  Try<v1::DownloadRequest, v1::DownloadResponse>(node, bytes);
  Try<v1::BeginPushRequest, v1::BeginPushResponse>(node, bytes);
  Try<v1::ShareMaximaRequest, v1::ShareMaximaResponse>(node, bytes);
  Try<v1::WaitMaximaRequest, v1::WaitMaximaResponse>(node, bytes);
  Try<v1::EndPushRequest, v1::EndPushResponse>(node, bytes);
  Try<v1::WaitCommitRequest, v1::WaitCommitResponse>(node, bytes);
  Try<v1::StageRequest, v1::StageResponse>(node, bytes);
  Try<v1::WaitStagedRequest, v1::WaitStagedResponse>(node, bytes);
  Try<v1::SubscribeRequest, v1::SubscribeResponse>(node, bytes);
  Try<v1::NextUpdateRequest, v1::NextUpdateResponse>(node, bytes);
  Try<v1::ReleaseRequest, v1::ReleaseResponse>(node, bytes);
  Try<v1::DescribeRequest, v1::DescribeResponse>(node, bytes);
  Try<v1::DigestRequest, v1::DigestResponse>(node, bytes);
  Try<v1::ListVersionsRequest, v1::ListVersionsResponse>(node, bytes);
  Try<v1::PinRequest, v1::PinResponse>(node, bytes);
  Try<v1::ListReadersRequest, v1::ListReadersResponse>(node, bytes);
  Try<v1::WaitInstalledRequest, v1::WaitInstalledResponse>(node, bytes);
  Try<v1::LeaveRequest, v1::LeaveResponse>(node, bytes);
  Try<v1::RemoveRequest, v1::RemoveResponse>(node, bytes);
  Try<v1::GetTimelineRequest, v1::GetTimelineResponse>(node, bytes);
  Try<v1::TestPeerRequest, v1::TestPeerResponse>(node, bytes);
  hand.RequireNoFailure();
}

std::vector<std::string> ClientSeeds() {
  const RankWeights weights(SmallModel(4, 1), 1, 2);  // Sync has uploaded its layout.
  const ContentId layout =
      ContentIdOf(tensors::SerialiseLayout(*tensors::CheckShards(weights.shards())));
  v1::BeginPushRequest push;
  push.set_session(kSession);
  *push.mutable_name() = NameOf({"", kSimModel});
  push.set_world_size(2);
  push.set_layout(layout);
  push.set_timeout_seconds(1);
  v1::StageRequest stage;
  stage.set_session(kSession);
  *stage.mutable_query()->mutable_name() = push.name();
  stage.mutable_query()->set_timeout_seconds(1);
  stage.set_layout(layout);
  v1::SubscribeRequest subscribe;
  subscribe.set_session(kSession);
  *subscribe.mutable_name() = push.name();
  subscribe.set_layout(layout);
  subscribe.set_group("replica");
  subscribe.set_size(1);
  subscribe.set_timeout_seconds(1);
  return {push.SerializeAsString(), stage.SerializeAsString(), subscribe.SerializeAsString()};
}

// Gives each of its answers once, whatever the question, and then none.
class ScriptedEtcd final : public EtcdClient {
 public:
  explicit ScriptedEtcd(const std::string& script) {
    for (const absl::string_view answer : absl::StrSplit(script, kFuzzSeparator)) {
      answers_.emplace_back(answer);
    }
  }
  std::unique_ptr<EtcdConnection> Connect(const HostPort& /*member*/) override {
    return std::make_unique<Connection>(answers_);
  }

 private:
  struct Script final : rpc::EtcdWatch {
    explicit Script(std::deque<std::string>& script) : answers(script) {}
    void Next(Reply<std::string> reply) override {
      if (answers.empty()) return;
      reply(answers.front());
      answers.pop_front();
    }
    std::deque<std::string>& answers;
  };

  struct Connection final : rpc::EtcdConnection {
    explicit Connection(std::deque<std::string>& answers) : script(answers) {}
    void Call(const std::string& /*method*/, const std::string& /*request*/,
              absl::Duration /*timeout*/, Reply<std::string> reply) override {
      script.Next(std::move(reply));
    }
    std::unique_ptr<rpc::EtcdWatch> Watch(const std::string& /*request*/,
                                          Reply<std::string> reply) override {
      script.Next(std::move(reply));
      return std::make_unique<Script>(script.answers);
    }
    Script script;
  };

  std::deque<std::string> answers_;
};

void AnswerAsEtcd(const std::string& script) {
  ScriptedEtcd etcd(script);
  Stagehand hand;
  hand.cluster.new_store = [&](const catalog::Dependencies& deps) {
    return NewEtcdStore(deps, etcd, {{"etcd", 1}}, "/root/");
  };
  hand.cluster.Launch("b");
  hand.RequireNoFailure();
}

std::vector<std::string> EtcdSeeds() {
  etcd::TxnResult done;
  done.set_succeeded(true);
  done.mutable_header()->set_revision(2);
  done.add_steps();
  etcd::Entry& head = *done.add_steps()->mutable_range()->add_entries();
  head.set_key("/root/head");
  head.set_value("1");
  etcd::Lease lease;
  lease.set_id(1);
  etcd::Entries page;
  page.add_entries()->set_key("/root/model/default/policy");
  etcd::Events events;
  *events.add_events()->mutable_entry() = head;
  return {absl::StrJoin(
      {done.SerializeAsString(), lease.SerializeAsString(), done.SerializeAsString(),
       page.SerializeAsString(), events.SerializeAsString(), done.SerializeAsString()},
      kFuzzSeparator)};
}

constexpr auto kNodeTargets = std::to_array<FuzzTarget>({
    {"peer_request", CallAsPeer, RequestSeeds},
    {"peer_response", AnswerAsPeer, ResponseSeeds},
    {"client_request", CallAsClient, ClientSeeds},
    {"etcd_response", AnswerAsEtcd, EtcdSeeds},
});

}  // namespace

std::span<const FuzzTarget> NodeTargets() { return kNodeTargets; }

}  // namespace rdmad::test
