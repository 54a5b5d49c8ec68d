#include "daemon/api/timeline.h"

#include <algorithm>
#include <ranges>

#include "common/text.h"
#include "common/units.h"
#include "daemon/catalog/catalog.h"
#include "daemon/metrics/events.h"
#include "daemon/rpc/peer_caller.h"

namespace rdmad::api {
namespace {

using Share = v1::GetTimelineResponse::Node;

constexpr absl::Duration kPeerPatience = absl::Seconds(3);

// The limit on the whole answer, which must fit in gRPC's 4 MiB. Beyond it, the read spans are left
// out.
constexpr size_t kMaxBytes = 3 * kMiB;

absl::StatusOr<metrics::Sync> Identify(const catalog::ModelView& view,
                                       std::optional<uint64_t> number) {
  const wire::Model& record = *view.record;
  for (const auto& version : std::views::reverse(record.versions())) {
    if (!number || version.number() == *number) return metrics::Sync::Of(view.key, version);
  }
  // A version that has retired or failed has a timeline too.
  if (number)
    return metrics::Sync{view.key, record.runs().empty() ? "" : *record.runs().rbegin(), *number};
  return NotFound("model %s has no version; see `rdmactl ls`", Quote(view.key.model));
}

Share ToShare(const std::string& node, const absl::StatusOr<wire::Response>& response) {
  Share share;
  share.set_name(node);
  if (!response.ok()) {
    share.set_error(Printable(response.status().message()));
    return share;
  }
  share.set_omitted(response->spans().omitted());
  for (const wire::Spans::Span& span : response->spans().spans()) {
    v1::GetTimelineResponse::Span& entry = *share.add_spans();
    entry.set_phase(span.phase());
    entry.set_track(span.track());
    entry.set_start_micros(span.start_micros());
    entry.set_end_micros(span.end_micros());
    entry.set_bytes(span.bytes());
  }
  return share;
}

void OmitReads(Share& share) {
  auto& spans = *share.mutable_spans();
  const auto reads = std::ranges::remove(spans, metrics::NameOf(metrics::Phase::kRead),
                                         &v1::GetTimelineResponse::Span::phase);
  share.set_omitted(share.omitted() + reads.size());
  spans.erase(reads.begin(), reads.end());
}

absl::StatusOr<v1::GetTimelineResponse> Assemble(const metrics::Sync& sync,
                                                 std::vector<Share> shares) {
  v1::GetTimelineResponse timeline;
  timeline.set_run(sync.run);
  timeline.set_version(sync.version);
  for (Share& share : shares) {
    if (!share.spans().empty() || !share.error().empty()) *timeline.add_nodes() = std::move(share);
  }
  if (timeline.nodes().empty()) {
    return NotFound("no node remembers %s; each keeps only its latest syncs",
                    catalog::DescribeVersion(sync.model, sync.version));
  }
  if (timeline.ByteSizeLong() > kMaxBytes)
    std::ranges::for_each(*timeline.mutable_nodes(), OmitReads);
  return timeline;
}

void AskMembers(const NodeHandle& node, const catalog::Members& members, const metrics::Sync& sync,
                Reply<v1::GetTimelineResponse> reply) {
  std::map<std::string, std::string> addresses;
  for (const auto& [name, member] : members.by_name) addresses[name] = member.address();
  addresses[node.config.name] = "";

  wire::Request request;
  wire::ListSpans& question = *request.mutable_list_spans();
  question.set_name_space(sync.model.name_space);
  question.set_model(sync.model.model);
  question.set_run(sync.run);
  question.set_version(sync.version);

  std::vector<Reply<Share>> shares = Gather(
      addresses.size(), std::move(reply).From<std::vector<Share>>(std::bind_front(Assemble, sync)));
  for (auto share = shares.begin(); const auto& [name, address] : addresses) {
    auto on_answer =
        [name, done = std::move(*share++)](const absl::StatusOr<wire::Response>& answer) mutable {
          done(ToShare(name, answer));
        };
    node.peers.Call(rpc::Peer{name, address}, request, Reply<wire::Response>(std::move(on_answer)),
                    kPeerPatience);
  }
}

}  // namespace

void GatherTimeline(const NodeHandle& node, const ModelKey& model, std::optional<uint64_t> version,
                    Reply<v1::GetTimelineResponse> reply) {
  auto on_view = [&node, version, reply = std::move(reply)](
                     const absl::StatusOr<catalog::ModelView>& view) mutable {
    const absl::StatusOr<metrics::Sync> sync = view.ok() ? Identify(*view, version) : view.status();
    if (!sync.ok()) return reply(sync.status());
    AskMembers(node, *view->members, *sync, std::move(reply));
  };
  node.catalog.Send(&catalog::Catalog::Read, model, Reply<catalog::ModelView>(std::move(on_view)));
}

}  // namespace rdmad::api
