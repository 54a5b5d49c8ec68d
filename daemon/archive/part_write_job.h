#pragma once

#include <functional>
#include <vector>
#include "daemon/archive/dependencies.h"
#include "daemon/archive/folder.h"
#include "daemon/parts/versions.h"
#include "daemon/plan/manifest.h"

namespace rdmad::archive {

// This node's share of getting one version into the store: it writes the parts that it holds. The
// holder of rank 0 also writes the version's record, and renames the folder once it is complete.
class PartWriteJob final : public Activity {
 public:
  // Leases the parts at once. `on_event` is called when the writing ends, in success or failure,
  // and again when the version is published.
  PartWriteJob(const Dependencies& deps, ModelKey model, wire::Version version,
               catalog::MembersRef members, bool persistent, std::function<void()> on_event);

  // Lets the writing begin.
  void Start();

  // Ensures that the version is never published. A write that is under way still runs to its end.
  void Cancel();

  // Answers when the parts are written or the job fails, or else after a while.
  void Ask(Reply<wire::Saved> reply);

  const ModelKey& model() const { return model_; }
  catalog::VersionId id() const { return catalog::IdOf(version_); }
  uint64_t sequence() const { return version_.sequence(); }
  bool publishes() const { return deps_.IsSelf(catalog::HolderOf(version_, 0)); }
  bool is_writing() const { return !written_ && failure_.ok(); }
  bool published() const { return published_; }
  bool failed() const { return !failure_.ok(); }

 private:
  void GetManifest();
  void Write();
  void OnWritten();
  void Check();
  void OnError(const absl::Status& error) override;
  void Fail(const absl::Status& error);
  void AnswerAll();

  const Dependencies& deps_;
  const ModelKey model_;
  const wire::Version version_;
  const catalog::MembersRef members_;
  const bool persistent_;
  const std::function<void()> on_event_;
  const disk::Path folder_;  // The model's.
  const absl::Time began_ = Now();
  parts::LeaseRef lease_;
  plan::ManifestRef manifest_;
  bool may_start_ = false;
  bool cancelled_ = false;
  bool written_ = false;
  bool checking_ = false;
  bool published_ = false;
  absl::Status failure_;
  std::vector<Reply<wire::Saved>> waiters_;
  Timer patience_;
};

}  // namespace rdmad::archive
