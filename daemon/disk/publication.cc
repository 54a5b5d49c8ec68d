#include "daemon/disk/publication.h"

#include <algorithm>
#include <utility>

#include "common/text.h"
#include "daemon/fabric/messages.h"
#include "daemon/network/peer_calls.h"

namespace rdmad {
namespace {

// How long one node's files may take to show on another.
constexpr absl::Duration kVisibilityTimeout = absl::Seconds(10);
constexpr absl::Duration kLongestPause = absl::Milliseconds(200);

}  // namespace

Publication::Publication(const NodeContext& context, ModelKey model, wire::Version version,
                         MembersRef members, Reply<void> done)
    : Activity(context.archive.mailbox()),
      context_(context),
      model_(std::move(model)),
      version_(std::move(version)),
      members_(std::move(members)),
      done_(std::move(done)) {
  // The holders are asked even for a folder that is there, which keeps it from being retired.
  const auto is_member = [this](const wire::Process& p) { return members_->Find(p) != nullptr; };
  std::ranges::all_of(version_.holders(), is_member) ? AskHolders() : Look();
}

void Publication::Look() {
  const disk::Path folder =
      disk::PublishedFolder(disk::ModelFolder(context_.config.store, model_), version_);
  Offload(
      Work::kBlocking, [folder] { return disk::Exists(folder); },
      IfOk<bool>([this, folder](bool exists) {
        if (exists) return done_(absl::OkStatus());
        const absl::Duration waited = std::max(Now() - all_written_at_, absl::ZeroDuration());
        if (waited > kVisibilityTimeout) {
          return done_(Diagnose(Problem::kStoreNotShared,
                                Unavailable("every holder has written its parts, but '%s' has not "
                                            "appeared",
                                            Printable(folder.string()))));
        }
        pause_ = After(std::min(waited, kLongestPause), [this] { AskHolders(); });
      }));
}

void Publication::AskHolders() {
  for (const wire::Process& holder : version_.holders()) {
    if (members_->Find(holder) != nullptr) continue;
    return done_(
        Unavailable("node %s died, restarted or left before it wrote its parts to the store",
                    Quote(holder.node())));
  }
  wire::Request request;
  wire::Save& save = *request.mutable_save();
  save.set_name_space(model_.name_space);
  save.set_model(model_.model);
  save.set_version_id(static_cast<uint64_t>(IdOf(version_)));
  save.set_persistent(context_.config.persist);
  std::vector<Reply<wire::Response>> replies =
      Gather(version_.holders_size(),
             IfOk<std::vector<wire::Response>>([this](const auto& all) { OnAnswers(all); }));
  for (size_t i = 0; const wire::Process& holder : version_.holders()) {
    CallPeer(context_, context_.IsSelf(holder) ? "" : members_->Find(holder)->address(), request,
             std::move(replies[i++]));
  }
}

void Publication::OnAnswers(const std::vector<wire::Response>& answers) {
  bool all_written = true;
  for (int i = 0; const wire::Response& answer : answers) {
    const std::string& node = version_.holders(i++).node();
    all_written = all_written && answer.saved().written();
    if (!answer.saved().has_obstacle()) continue;
    return done_(
        WithContext(FromWire(answer.saved().obstacle()).ToError(), "on node " + Quote(node)));
  }
  all_written_at_ = all_written ? std::min(all_written_at_, Now()) : absl::InfiniteFuture();
  Look();
}

}  // namespace rdmad
