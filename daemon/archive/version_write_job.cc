#include "daemon/archive/version_write_job.h"

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "daemon/fabric/messages.h"
#include "daemon/rpc/peer_caller.h"

namespace rdmad::archive {
namespace {

// How long one node's files may take to show on another.
constexpr absl::Duration kVisibilityTimeout = absl::Seconds(10);
// Bounds on the back-off between looks for the folder.
constexpr absl::Duration kLongestVisibilityPause = absl::Milliseconds(200);
constexpr absl::Duration kShortestPause = absl::Milliseconds(1);

}  // namespace

VersionWriteJob::VersionWriteJob(const Dependencies& deps, ModelKey model, wire::Version version,
                                 const catalog::MembersRef& members, Reply<void> done)
    : Activity(deps.archive.mailbox()),
      deps_(deps),
      model_(std::move(model)),
      version_(std::move(version)),
      members_(members),
      interest_(runtime().Random()),
      done_(std::move(done)) {
  const auto is_member = [this](const wire::Process& p) { return members_->Find(p) != nullptr; };
  if (!version_.durable() && std::ranges::all_of(version_.holders(), is_member)) {
    AskHolders();
    return;
  }
  // A holder that is listed may be dead all the same, so nothing waits for its answer.
  Tell(catalog::HolderOf(version_, 0), /*release=*/false, {});
  Look();
}

VersionWriteJob::~VersionWriteJob() {
  for (const wire::Process& holder : version_.holders()) Tell(holder, /*release=*/true, {});
}

void VersionWriteJob::Look() {
  const disk::Path folder = PublishedFolder(ModelFolder(deps_.store, model_), version_);
  Offload(
      Work::kStore, [folder] { return Exists(folder); }, IfOk<bool>([this, folder](bool exists) {
        if (exists) {
          heartbeat_ = After(kInterestLifetime / 4, [this] { KeepInterest(); });
          return done_(absl::OkStatus());
        }
        const absl::Duration waited = Now() - all_written_at_;
        if (waited > kVisibilityTimeout) {
          return done_(
              Diagnose(Problem::kStoreNotShared,
                       Unavailable("every holder has written its parts, but '%s' has not appeared",
                                   Printable(folder.string()))));
        }
        const bool is_writing = all_written_at_ == absl::InfiniteFuture();
        pause_ = After(is_writing ? kLongestVisibilityPause / 10
                                  : std::clamp(waited, kShortestPause, kLongestVisibilityPause),
                       [this] { AskHolders(); });
      }));
}

void VersionWriteJob::AskHolders() {
  if (catalog::IsOnlyInStore(version_)) {
    return done_(NotFound("only the store had it, and this node does not see it there"));
  }
  for (const wire::Process& holder : version_.holders()) {
    if (members_->Find(holder) != nullptr) continue;
    return done_(
        Unavailable("node %s died, restarted or left before it wrote its parts to the store",
                    Quote(holder.node())));
  }
  std::vector<Reply<wire::Response>> replies =
      Gather(version_.holders_size(),
             IfOk<std::vector<wire::Response>>([this](const auto& all) { OnAnswers(all); }));
  for (size_t i = 0; const wire::Process& holder : version_.holders()) {
    Tell(holder, /*release=*/false, std::move(replies[i++]));
  }
}

void VersionWriteJob::OnAnswers(const std::vector<wire::Response>& answers) {
  bool all_written = true;
  for (int i = 0; const wire::Response& answer : answers) {
    const std::string& node = version_.holders(i++).node();
    all_written = all_written && answer.saved().written();
    if (!answer.saved().has_obstacle()) continue;
    return done_(WithContext(fabric::FromWire(answer.saved().obstacle()).ToError(),
                             "on node " + Quote(node)));
  }
  all_written_at_ = all_written ? std::min(all_written_at_, Now()) : absl::InfiniteFuture();
  Look();
}

// Keeps the folder from being deleted. On a network file system, an open file does not survive its
// removal by another node.
void VersionWriteJob::KeepInterest() {
  Tell(catalog::HolderOf(version_, 0), /*release=*/false, {});
  heartbeat_ = After(kInterestLifetime / 4, [this] { KeepInterest(); });
}

void VersionWriteJob::Tell(const wire::Process& holder, bool release,
                           Reply<wire::Response> reply) const {
  const wire::Member* member = members_->Find(holder);
  if (member == nullptr) return;
  wire::Request request;
  wire::Save& save = *request.mutable_save();
  save.set_name_space(model_.name_space);
  save.set_model(model_.model);
  save.set_version_id(static_cast<uint64_t>(catalog::IdOf(version_)));
  save.set_sequence(version_.sequence());
  save.set_persistent(deps_.persist);
  save.set_interest(interest_);
  save.set_release(release);
  deps_.peers.Call(deps_.IsSelf(holder) ? rpc::Peer() : rpc::Peer::Of(*member), std::move(request),
                   std::move(reply));
}

}  // namespace rdmad::archive
