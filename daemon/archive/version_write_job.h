#pragma once

#include <functional>

#include "daemon/actor/actor.h"
#include "daemon/archive/dependencies.h"
#include "daemon/archive/folder.h"
#include "daemon/catalog/view.h"

namespace rdmad::archive {

// A holder drops a node's interest in a version unless it is renewed within this time.
inline constexpr absl::Duration kInterestLifetime = absl::Seconds(10);

// Has a version written to the store, unless it is already there, and keeps it there until this job
// is destroyed. Every holder must write its parts, even those that nobody will read, because a
// version appears whole or not at all. Any number of nodes may do this at once.
class VersionWriteJob final : public Activity {
 public:
  // `done` is answered when this node can see the folder. NOT_FOUND means that the version has been
  // retired. The caller keeps `members` up to date.
  VersionWriteJob(const Dependencies& deps, ModelKey model, wire::Version version,
                  const catalog::MembersRef& members, Reply<void> done);
  ~VersionWriteJob() override;

 private:
  void Look();
  void AskHolders();
  void OnAnswers(const std::vector<wire::Response>& answers);
  void KeepInterest();
  void Tell(const wire::Process& holder, bool release, Reply<wire::Response> reply) const;
  void OnError(const absl::Status& error) override { done_(error); }

  const Dependencies& deps_;
  const ModelKey model_;
  const wire::Version version_;
  const catalog::MembersRef& members_;
  const uint64_t interest_;
  Reply<void> done_;
  absl::Time all_written_at_ = absl::InfiniteFuture();
  Timer pause_;
  Timer heartbeat_;
};

}  // namespace rdmad::archive
