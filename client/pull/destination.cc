#include "client/pull/destination.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/status.h"

namespace rdmad::pull {
namespace {

// Two stages may overlap, and successive versions may alternate between GPU and host memory.
constexpr size_t kMostIdleInstalls = 3;

}  // namespace

Destination::Destination(std::shared_ptr<const tensors::ShardSet> set)
    : everything_(set == nullptr),
      set_(everything_ ? std::make_shared<const tensors::ShardSet>() : std::move(set)) {}

absl::StatusOr<std::shared_ptr<const Destination::Layout>> Destination::GetLayout(bool strict) {
  if (!CheckNotForked().ok()) return MakeLayout(strict);
  const MutexLock lock(mutex_);
  std::shared_ptr<const Layout>& layout = layouts_[strict ? 1 : 0];
  if (layout == nullptr) {
    RDMAD_ASSIGN_OR_RETURN(layout, MakeLayout(strict));
  }
  return layout;
}

absl::StatusOr<std::shared_ptr<const Destination::Layout>> Destination::MakeLayout(
    bool strict) const {
  RDMAD_RETURN_IF_ERROR(tensors::CheckDestinations(set_->shards));
  v1::Layout flags;
  flags.set_everything(everything_);
  flags.set_skip_missing(!strict);
  auto layout = std::make_shared<Layout>();
  layout->bytes = absl::StrCat(set_->layout, set_->TiesLayout(), flags.SerializeAsString());
  layout->fingerprint = FingerprintOf(layout->bytes);
  return layout;
}

absl::StatusOr<Destination::LentInstall> Destination::LendInstall(
    const std::shared_ptr<const v1::InstallPlan>& plan, const std::vector<Source>& sources) {
  std::unique_ptr<Install> install = TakeIdle(plan, sources);
  if (install == nullptr) {
    ++installs_prepared_;
    RDMAD_ASSIGN_OR_RETURN(Install fresh, Install::Prepare(*plan, sources, set_->shards));
    install = std::make_unique<Install>(std::move(fresh));
  } else {
    RDMAD_RETURN_IF_ERROR(install->ReadFrom(sources, set_->shards));
  }
  return LentInstall(install.release(),
                     [self = shared_from_this(), weak = std::weak_ptr(plan)](Install* lent) {
                       self->KeepIdle({weak, std::unique_ptr<Install>(lent)});
                     });
}

std::unique_ptr<Install> Destination::TakeIdle(const std::shared_ptr<const v1::InstallPlan>& plan,
                                               const std::vector<Source>& sources) {
  if (!CheckNotForked().ok()) return nullptr;
  const MutexLock lock(mutex_);
  std::erase_if(idle_, [](const IdleInstall& idle) { return idle.plan.expired(); });
  const auto found = std::ranges::find_if(idle_, [&](const IdleInstall& idle) {
    return idle.plan.lock() == plan && idle.install->CanReadFrom(sources);
  });
  if (found == idle_.end()) return nullptr;
  std::unique_ptr<Install> install = std::move(found->install);
  idle_.erase(found);
  return install;
}

void Destination::KeepIdle(IdleInstall idle) {
  if (!CheckNotForked().ok()) return;
  const MutexLock lock(mutex_);
  idle_.push_front(std::move(idle));
  if (idle_.size() > kMostIdleInstalls) idle_.pop_back();
}

}  // namespace rdmad::pull
