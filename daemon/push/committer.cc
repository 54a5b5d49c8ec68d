#include "daemon/push/committer.h"

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "daemon/base/log.h"
#include "daemon/catalog/catalog.h"
#include "daemon/plan/commit_checks.h"
#include "daemon/plan/planner.h"
#include "daemon/plan/replicas.h"
#include "daemon/rpc/peer_caller.h"

namespace rdmad::push {
namespace {

constexpr size_t kShardsPerDigestCall = 65'536;
constexpr absl::Duration kCommitRetryInterval = absl::Milliseconds(200);

// Returns the index of `value` in `table`, adding it if `key` is new.
template <typename T>
uint32_t Intern(google::protobuf::RepeatedPtrField<T>& table,
                std::map<std::string, uint32_t>& indexes, const std::string& key, const T& value) {
  const auto [entry, is_new] = indexes.try_emplace(key, table.size());
  if (is_new) *table.Add() = value;
  return entry->second;
}

wire::Version Summarise(const CompleteVersion& complete, const plan::Manifest& manifest) {
  const wire::SealedPart& first = *complete.ranks.front().part;
  wire::Version version;
  version.set_run(first.attempt().run());
  version.set_number(first.attempt().version());
  version.set_life(first.attempt().life());
  version.set_keep(first.keep());
  version.set_metadata(first.metadata());
  version.set_tensors(manifest.tensors().size());
  version.set_bytes(manifest.size_bytes());
  std::map<std::string, uint32_t> holders;
  std::map<std::string, uint32_t> layouts;
  for (const auto& [part, holder] : complete.ranks) {
    wire::Version::Part& entry = *version.add_parts();
    entry.set_id(part->id());
    entry.set_holder(
        Intern(*version.mutable_holders(), holders, part->holder().node(), part->holder()));
    if (version.addresses_size() < version.holders_size()) {
      version.add_addresses(holder.is_local() ? complete.own_address : holder.address);
    }
    entry.set_layout(Intern(*version.mutable_layouts(), layouts, part->layout(), part->layout()));
  }
  return version;
}

// Refuses an fp8= that matched nothing. One pipeline stage may rightly have nothing to quantise, so
// this is checked over the whole version.
absl::Status CheckFp8WasMade(const CompleteVersion& complete) {
  bool asked = false;
  for (const auto& [part, holder] : complete.ranks) {
    if (part->fp8_made()) return absl::OkStatus();
    asked = asked || part->fp8_asked();
  }
  if (!asked) return absl::OkStatus();
  return InvalidArgument(
      "fp8= matches no fp32, bf16 or fp16 tensor of two dimensions or more, on any rank; check its "
      "patterns against the tensors' names, or leave it out");
}

}  // namespace

class Committer::Job final : public Activity {
 public:
  Job(const Dependencies& deps, CompleteVersion version,
      std::weak_ptr<const plan::Manifest>& passed, Reply<void> done)
      : Activity(deps.committer.mailbox()),
        deps_(deps),
        version_(std::move(version)),
        passed_(passed),
        done_(std::move(done)) {}

  uint64_t id() const { return version_.ranks.front().part->id(); }

  void Start() {
    if (const absl::Status made = CheckFp8WasMade(version_); !made.ok()) return done_(made);
    std::vector<plan::LayoutSource> layouts;
    layouts.reserve(version_.ranks.size());
    for (const auto& [part, holder] : version_.ranks) layouts.push_back({part->layout(), holder});
    deps_.planner.Send(&plan::Planner::GetManifest, std::move(layouts),
                       Then<plan::ManifestRef>([this](absl::StatusOr<plan::ManifestRef> manifest) {
                         if (absl::IsResourceExhausted(manifest.status()))
                           return done_(InvalidArgument("%s", manifest.status().message()));
                         if (!manifest.ok()) return OnError(manifest.status());
                         manifest_ = *std::move(manifest);
                         CheckManifest();
                       }));
  }

 private:
  void OnError(const absl::Status& error) override {
    if (absl::IsInvalidArgument(error)) return done_(error);
    if (!std::exchange(warned_, true)) {
      LogWarning("cannot commit %s yet: %s", catalog::DescribeForLog(version_.model),
                 error.message());
    }
    pause_ = After(kCommitRetryInterval, [this] { Start(); });
  }

  void CheckManifest() {
    if (passed_.lock() != manifest_) {
      if (const absl::Status may = plan::CheckMayCommit(*manifest_); !may.ok()) return done_(may);
      passed_ = manifest_;
    }
    CollectChecksums();
  }

  // Asks one holder about some shards of its ranks.
  struct DigestCall {
    std::vector<std::pair<int, size_t>> ranks;  // Each rank, with its number of shards.
    size_t shards = 0;
    wire::Request request;
  };

  std::vector<DigestCall> ListDigestCalls() const {
    std::vector<DigestCall> calls;
    std::map<std::string, size_t> last_call;  // By node.
    for (const auto& [rank, all] : plan::ListReplicatedShards(*manifest_)) {
      const wire::SealedPart& part = *version_.ranks[rank].part;
      for (absl::Span<const uint32_t> left = all; !left.empty();) {
        auto [last, is_new] = last_call.try_emplace(part.holder().node());
        if (is_new || calls[last->second].shards == kShardsPerDigestCall) {
          last->second = calls.size();
          calls.emplace_back();
        }
        DigestCall& call = calls[last->second];
        const auto shards = left.subspan(0, kShardsPerDigestCall - call.shards);
        left.remove_prefix(shards.size());
        call.ranks.emplace_back(rank, shards.size());
        call.shards += shards.size();
        wire::Digest::Part& asked = *call.request.mutable_digest()->add_parts();
        asked.set_id(part.id());
        asked.mutable_shards()->Add(shards.begin(), shards.end());
      }
    }
    return calls;
  }

  void CollectChecksums() {
    calls_ = ListDigestCalls();
    std::vector<Reply<wire::Response>> replies =
        Gather(calls_.size(),
               IfOk<std::vector<wire::Response>>(std::bind_front(&Job::CompareChecksums, this)));
    for (size_t i = 0; DigestCall & call : calls_) {
      deps_.peers.Call(version_.ranks[call.ranks.front().first].holder, std::move(call.request),
                       std::move(replies[i++]),
                       std::max(version_.deadline - Now(), rpc::kPeerCallTimeout));
    }
  }

  void CompareChecksums(const std::vector<wire::Response>& responses) {
    std::map<int, std::vector<uint64_t>> checksums;
    for (size_t i = 0; const DigestCall& call : calls_) {
      const auto& received = responses[i++].digests().checksums();
      if (std::cmp_not_equal(received.size(), call.shards)) {
        return OnError(Unavailable("the holder of rank %d sent too few or too many checksums",
                                   call.ranks.front().first));
      }
      for (const uint64_t* next = received.data(); const auto& [rank, shards] : call.ranks) {
        checksums[rank].insert(checksums[rank].end(), next, next + shards);
        next += shards;
      }
    }
    if (const absl::Status agree = plan::CheckReplicasAgree(*manifest_, checksums); !agree.ok()) {
      return done_(agree);
    }
    Record();
  }

  void Record() {
    wire::Version version = Summarise(version_, *manifest_);
    version.set_sequence(deps_.clock.NowMicros());
    const catalog::Catalog::Change commit = [first = version_.ranks.front().part, version,
                                             persistent = deps_.persist](wire::Model& record) {
      catalog::Commit(record, first->attempt(), version, persistent);
      return absl::OkStatus();
    };
    deps_.catalog.Send(&catalog::Catalog::Update, version_.model, commit,
                       Now() + catalog::kSessionLifetime,
                       IfOk<catalog::ModelRecord>(
                           [this](const catalog::ModelRecord&) { done_(absl::OkStatus()); }));
  }

  const Dependencies& deps_;
  const CompleteVersion version_;
  std::weak_ptr<const plan::Manifest>& passed_;
  Reply<void> done_;
  plan::ManifestRef manifest_;
  std::vector<DigestCall> calls_;
  bool warned_ = false;
  Timer pause_;
};

Committer::Committer(const Dependencies& deps) : Actor(deps.committer), deps_(deps) {}

Committer::~Committer() = default;

void Committer::Commit(CompleteVersion version, Reply<void> reply) {
  auto& queue = queues_[version.model];
  queue.push_back(std::make_unique<Job>(deps_, std::move(version), passed_, std::move(reply)));
  if (queue.size() == 1) queue.front()->Start();
}

void Committer::Finish(const ModelKey& model, uint64_t first_part) {
  auto& queue = queues_[model];
  const bool was_running = !queue.empty() && queue.front()->id() == first_part;
  std::erase_if(queue, [first_part](const auto& job) { return job->id() == first_part; });
  if (queue.empty()) {
    queues_.erase(model);
  } else if (was_running) {
    queue.front()->Start();
  }
}

}  // namespace rdmad::push
