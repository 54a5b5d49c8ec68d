// Limits that real processes would take too long to reach, at their real figures.

#include "absl/strings/str_cat.h"
#include "client/session/history.h"
#include "daemon/api/node_handle.h"
#include "daemon/catalog/catalog_host.h"
#include "daemon/edge/call_limits.h"
#include "daemon/fabric/pairing.h"
#include "daemon/metrics/monitor.h"
#include "daemon/plan/documents.h"
#include "daemon/plan/planner.h"
#include "daemon/serve/piece_server.h"
#include "tests/daemon/layouts.h"
#include "tests/limits/caps.h"
#include "tests/sim/sim_client.h"
#include "tests/support/daemon_names.h"
#include "tests/support/matchers.h"

namespace rdmad::test {
namespace {

// Calls an actor's method that answers at once.
template <typename T, typename A, typename Method, typename... Args>
absl::StatusOr<T> Answer(A& actor, Method method, const Args&... args) {
  absl::StatusOr<T> answer;
  (actor.*method)(args..., Reply<T>([&](absl::StatusOr<T> given) { answer = std::move(given); }));
  return answer;
}

// For one actor by itself.
class ActorLimitsTest : public testing::Test {
 protected:
  // Sends `count` chunks of 1 MiB, and leaves the upload open.
  static absl::Status Upload(Documents& documents, uint64_t session, uint64_t first,
                             uint64_t count) {
    v1::UploadRequest request;
    request.set_session(session);
    request.set_chunk(std::string(kMiB, 'x'));
    for (uint64_t i = first; i < first + count; ++i) {
      request.set_offset(i * kMiB);
      RDMAD_RETURN_IF_ERROR(
          Answer<v1::UploadResponse>(documents, &Documents::Upload, request).status());
    }
    return absl::OkStatus();
  }

  SimRuntime runtime{0};
  SimNetwork network{runtime};
  NodeHandle context{runtime, network, {.name = "a"}};
};

TEST_F(ActorLimitsTest, ADocumentEndsAtOneGibibyte) {
  const Caps caps(2 * kGiB);
  Documents documents(context.documents, context.peers, context.workspace);
  documents.OnSessionOpened({SessionId{1}});
  ASSERT_TRUE(Succeeds(Upload(documents, 1, 0, 1024)));
  EXPECT_TRUE(Fails(Upload(documents, 1, 1024, 1), Code::kInvalidArgument, {"at most 1.00 GiB"}));
  EXPECT_TRUE(Succeeds(Upload(documents, 1, 0, 2)));
}

TEST_F(ActorLimitsTest, DocumentsInTransitShareALimitThatStalledOnesGiveBack) {  // ALONE
  const Caps caps(48 * kMiB);
  const NodeHandle small(runtime, network, {.name = "a", .workspace_bytes = 48 * kMiB});
  Documents documents(small.documents, small.peers, small.workspace);
  small.documents.mailbox()->Attach(documents, [](const absl::Status& why) { FAIL() << why; });
  for (const uint64_t session : {1, 2, 3}) documents.OnSessionOpened({SessionId{session}});
  EXPECT_TRUE(Fails(Upload(documents, 1, 0, 9), Code::kResourceExhausted, {"workspace"}));
  for (const uint64_t session : {1, 2}) ASSERT_TRUE(Succeeds(Upload(documents, session, 0, 8)));

  EXPECT_TRUE(Succeeds(Upload(documents, 3, 0, 1)));
  EXPECT_TRUE(Fails(Upload(documents, 3, 1, 1), Code::kUnavailable, {"in transit", "16.0 MiB"}));
  EXPECT_EQ(runtime.refusals().Of(Queue::kDocuments), 1);

  runtime.RunFor(absl::Seconds(31));
  EXPECT_TRUE(Succeeds(Upload(documents, 3, 0, 8)));
  EXPECT_TRUE(Fails(Upload(documents, 1, 8, 1), Code::kNotFound));  // The client then starts again.
}

TEST_F(ActorLimitsTest, TheBuiltInCatalogRefusesOnlyNewNodesAndKeys) {
  const Caps caps(512 * kMiB, 60);
  CatalogHost host({.catalog_host = context.catalog_host, .self = context.self});
  const auto open = [&](uint64_t resume) {
    wire::OpenSession request;
    request.set_resume(resume);
    return Answer<wire::Response>(host, &CatalogHost::Open, context.self, request);
  };
  const uint64_t session = Must(open(0)).session_opened().session();
  for (int node = 1; node < 16'384; ++node) Must(open(0));
  EXPECT_TRUE(Fails(open(0), Code::kResourceExhausted, {"16384 nodes"}));
  EXPECT_EQ(Must(open(session)).session_opened().session(), session);

  wire::Write request;
  request.set_session(session);
  request.set_value("value");
  const auto write = [&](int key) {
    request.set_key(absl::StrCat(key));
    return Answer<wire::Response>(host, &CatalogHost::Write, context.self, request);
  };
  const uint64_t first = Must(write(0)).written().revision();
  for (int key = 1; key < 1'000'000; ++key) Must(write(key));
  EXPECT_TRUE(Fails(write(-1), Code::kResourceExhausted, {"1000000 keys"}));
  request.set_if_revision(first);
  EXPECT_TRUE(Must(write(0)).written().applied());
}

TEST_F(ActorLimitsTest, TimelinesKeepTheLatestAndCountTheRest) {
  const Caps caps(16 * kMiB);
  Monitor monitor(context.monitor, context.clock);
  for (uint64_t version = 1; version <= 17; ++version) {
    for (const Phase phase : {Phase::kRead, Phase::kInstall}) {
      for (int i = 0; i < 10'000; ++i) monitor.OnSpan({.version = version}, {.phase = phase});
    }
  }
  const auto list = [&](uint64_t version) {
    wire::ListSpans request;
    request.set_version(version);
    return Must(Answer<wire::Response>(monitor, &Monitor::ListSpans, context.self, request))
        .spans();
  };
  EXPECT_EQ(list(1).spans_size(), 0);
  const wire::Spans kept = list(2);
  EXPECT_EQ(kept.spans_size(), 1024);
  EXPECT_EQ(std::ranges::count(kept.spans(), "read", &wire::Spans::Span::phase), 768);
  EXPECT_EQ(kept.omitted(), 20'000 - 1024);
}

TEST(NodeLimitsTest, ALongerTimeoutIsCutToAYear) {
  const Caps caps(64 * kMiB);
  SimCluster cluster(0);
  v1::DescribeRequest request;
  request.mutable_query()->mutable_name()->set_model("absent");
  request.mutable_query()->set_timeout_seconds(1e300);
  Serve(cluster.node("catalog"), request, {});
  cluster.runtime.RunFor(absl::Seconds(1));
  EXPECT_NEAR(absl::ToDoubleHours(cluster.runtime.last_due() - cluster.runtime.Now()), 24 * 365,
              0.01);
}

TEST(NodeLimitsTest, APlanThatWasRefusedIsNotWorkedOutAgain) {
  const Caps caps(64 * kMiB);
  SimCluster cluster(0);
  const auto plan = [&](const ManifestRef& manifest, Layout wants) {
    wants.id = "the same";
    return cluster.Await<PlanRef>([&](Reply<PlanRef> reply) {
      cluster.node("catalog").planner.Send(
          &Planner::GetPlan, manifest, std::make_shared<const Layout>(wants),
          std::vector{Reach::kLocal}, Arrangements(), std::move(reply));
    });
  };
  const Layout huge = WholeTensors({{"w", DType::kU8, {kMaxTensorElements}}});
  const ManifestRef manifest = Must(BuildManifest({huge}));
  EXPECT_TRUE(Fails(plan(manifest, huge), Code::kResourceExhausted, {"copies"}));
  // Only a planner that went by the ID would refuse these wants, which are none.
  EXPECT_TRUE(Fails(plan(manifest, {}), Code::kResourceExhausted, {"copies"}));
}

TEST(NodeLimitsTest, OnlyAPeersFirstPortsAreConsidered) {
  const Caps caps(64 * kMiB);
  const auto is_paired = [](int position) {
    wire::Ports ours;
    ours.add_ports()->set_transport("tcp");
    wire::Ports theirs;
    for (int i = 0; i < 100'000; ++i)
      theirs.add_ports()->set_transport(i == position ? "tcp" : "verbs");
    Pairing pairing;
    pairing.BeginSearch(ours, std::move(theirs));
    return !pairing.NextRound(absl::UnixEpoch()).empty();
  };
  EXPECT_TRUE(is_paired(255));
  EXPECT_FALSE(is_paired(256));
}

TEST(NodeLimitsTest, AProcessRemembersItsLatestModels) {
  const Caps caps(8 * kMiB);
  session::ProcessHistory process(1);
  const auto model = [&](int i) {
    return session::ModelHistory(process, NameOf({"", absl::StrCat(i)}));
  };
  v1::BeginPushResponse begun;
  begun.set_life(7);
  constexpr int kModels = (25 * 4096) + 1;  // The oldest have just been dropped.
  for (int i = 0; i < kModels; ++i) model(i).OnPushBegun(begun, /*is_publication=*/false);
  for (int i = kModels - 4096; i < kModels; ++i) ASSERT_EQ(model(i).AsTrainer().life(), 7) << i;
  EXPECT_EQ(model(0).AsTrainer().life(), 0);
}

TEST(NodeLimitsTest, ANodeHasAtMost65536StreamsAndLeases) {
  SimCluster cluster(0);
  SimClient trainer(cluster, "catalog");
  const uint64_t part = Must(trainer.Push(RankWeights(SmallModel(8), 0, 1), {}));
  ASSERT_TRUE(Succeeds(trainer.WaitCommitted(part)));
  const auto ask = [&](auto method, const auto& request) {
    return cluster.Await<wire::Response>([&](Reply<wire::Response> reply) {
      cluster.node("catalog").piece_server.Send(method, wire::Process(), request, std::move(reply));
    });
  };
  const auto open = [&](uint64_t id) {
    wire::Read read;
    read.set_stream(id);
    read.mutable_open()->add_ends()->set_port("fast0");
    for (int i = 0; i < 2; ++i) read.mutable_open()->add_piece_ids(1);
    return ask(&PieceServer::Read, read);
  };
  const auto lease = [&](uint64_t id) {
    wire::Lease request;
    request.set_id(id);
    request.add_parts(part);
    return ask(&PieceServer::Lease, request);
  };
  for (uint64_t id = 1; id <= 65'536; ++id) ASSERT_TRUE(Succeeds(open(id)));
  EXPECT_TRUE(Fails(open(0), Code::kUnavailable, {"too many readers"}));
  for (uint64_t id = 1; id <= 65'536; ++id) ASSERT_TRUE(Succeeds(lease(id)));
  EXPECT_TRUE(Fails(lease(0), Code::kUnavailable, {"too many readers"}));
}

TEST(NodeLimitsTest, OnePeersStreamsHaveAtMostAMillionPieces) {  // ALONE
  SimCluster cluster(0);
  const auto open = [&](const std::string& node, uint64_t stream) {
    wire::Process from;
    from.set_node(node);
    wire::Read read;
    read.set_stream(stream);
    read.mutable_open()->add_ends()->set_port("fast0");
    for (int i = 0; i < 2 * 262'144; ++i) read.mutable_open()->add_piece_ids(1);
    return cluster.Await<wire::Response>([&](Reply<wire::Response> reply) {
      cluster.node("catalog").piece_server.Send(&PieceServer::Read, from, read, std::move(reply));
    });
  };
  for (const uint64_t stream : {1, 2, 3, 4}) ASSERT_TRUE(Succeeds(open("greedy", stream)));
  EXPECT_TRUE(Fails(open("greedy", 5), Code::kUnavailable, {"too many pieces"}));
  EXPECT_TRUE(Succeeds(open("other", 1)));
  cluster.runtime.RunFor(absl::Seconds(11));
  EXPECT_TRUE(Succeeds(open("greedy", 5)));
}

TEST(NodeLimitsTest, APeerThatFloodsLosesOnlyItsOwnNewWork) {  // ALONE
  const Caps caps(16 * kMiB);
  edge::CallLimits limits;
  Refusals refusals;
  const grpc::ServerContext call;
  wire::Request request;
  request.mutable_from()->set_node("flood");
  request.mutable_read()->set_more(true);
  std::vector<Admission::Ticket> tickets(4096);
  for (Admission::Ticket& ticket : tickets) ticket = Must(limits.Admit(call, request, refusals));
  EXPECT_TRUE(Fails(limits.Admit(call, request, refusals), Code::kUnavailable, {"4096 calls"}));
  EXPECT_EQ(refusals.Of(Queue::kPeerCalls), 1);

  wire::Request other = request;
  other.mutable_from()->set_node("other");
  EXPECT_TRUE(Succeeds(limits.Admit(call, other, refusals)));
  request.mutable_read()->set_more(false);
  request.mutable_read()->set_close(true);
  EXPECT_TRUE(Succeeds(limits.Admit(call, request, refusals)));
  request.mutable_lease()->set_end(true);
  EXPECT_TRUE(Succeeds(limits.Admit(call, request, refusals)));
  request.mutable_watch();
  EXPECT_TRUE(Succeeds(limits.Admit(call, request, refusals)));
}

}  // namespace
}  // namespace rdmad::test
