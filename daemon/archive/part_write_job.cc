#include "daemon/archive/part_write_job.h"

#include <algorithm>
#include <set>
#include <utility>

#include "daemon/archive/part_writer.h"
#include "daemon/base/log.h"
#include "daemon/fabric/messages.h"
#include "daemon/parts/shard_bytes.h"
#include "daemon/plan/planner.h"

namespace rdmad::archive {
namespace {

using disk::Path;

// Well below the caller's timeout, so that a slow disk is not taken for a dead node.
constexpr absl::Duration kAnswerPatience = absl::Seconds(2);

absl::Status CompleteAndWriteRecord(const Path& model_folder, wire::StoredVersion record,
                                    const plan::Manifest& manifest,
                                    const plan::DocumentRef& metadata) {
  std::set<const plan::Document*> documents = {metadata.get()};
  for (int rank = 0; rank < manifest.world_size(); ++rank) {
    documents.insert(manifest.layout(rank)->document.get());
  }
  documents.erase(nullptr);
  for (const plan::Document* document : documents) record.add_documents(document->bytes);

  return WriteVersionRecord(IncomingFolder(model_folder, record.version()), record);
}

// Returns whether the version is published.
absl::StatusOr<bool> Publish(const Path& model_folder, const wire::Version& version) {
  const Path published = PublishedFolder(model_folder, version);
  RDMAD_ASSIGN_OR_RETURN(const bool exists, Exists(published));
  if (exists) return true;
  const Path incoming = IncomingFolder(model_folder, version);
  RDMAD_ASSIGN_OR_RETURN(const auto names, disk::ListNames(incoming));
  if (!HasVersionRecord(names)) return Aborted("it was removed from the store");
  for (int rank = 0; rank < version.parts_size(); ++rank) {
    if (!std::ranges::binary_search(names, PartRecordName(rank))) return false;
  }
  RDMAD_RETURN_IF_ERROR(disk::Rename(incoming, published));
  return true;
}

}  // namespace

PartWriteJob::PartWriteJob(const Dependencies& deps, ModelKey model, wire::Version version,
                           catalog::MembersRef members, bool persistent,
                           std::function<void()> on_event)
    : Activity(deps.archive.mailbox()),
      deps_(deps),
      model_(std::move(model)),
      version_(std::move(version)),
      members_(std::move(members)),
      persistent_(persistent),
      on_event_(std::move(on_event)),
      folder_(ModelFolder(deps.store, model_)) {
  std::vector<uint64_t> parts;
  for (const wire::Version::Part& part : version_.parts()) {
    if (deps.IsSelf(version_.holders(static_cast<int>(part.holder())))) parts.push_back(part.id());
  }
  deps.versions.Send(&parts::Versions::Grant, std::move(parts),
                     parts::LeaseTerms{.holder = "the store"},
                     IfOk<parts::LeaseRef>([this](parts::LeaseRef lease) {
                       lease_ = std::move(lease);
                       GetManifest();
                     }));
}

void PartWriteJob::GetManifest() {
  deps_.planner.Send(&plan::Planner::GetManifest,
                     plan::ListLayoutSources(deps_.self, version_, *members_),
                     IfOk<plan::ManifestRef>([this](plan::ManifestRef manifest) {
                       manifest_ = std::move(manifest);
                       if (may_start_) Write();
                     }));
}

void PartWriteJob::Start() {
  if (!std::exchange(may_start_, true) && manifest_ != nullptr) Write();
}

void PartWriteJob::Cancel() {
  if (std::exchange(cancelled_, true) || failed()) return;
  const bool workers_are_busy = is_writing() && may_start_ && manifest_ != nullptr;
  if (!workers_are_busy) Fail(NotFound("it has been removed"));
}

void PartWriteJob::Write() {
  wire::StoredVersion record;
  record.set_name_space(model_.name_space);
  record.set_model(model_.model);
  *record.mutable_version() = version_;
  record.mutable_version()->clear_addresses();
  record.mutable_version()->clear_durable();
  record.set_persistent(persistent_);

  std::vector<Reply<bool>> replies =
      Gather(lease_->parts.size(), IfOk<std::vector<bool>>([this](const auto&) { OnWritten(); }));
  for (size_t i = 0; i < replies.size(); ++i) {
    const auto write = [folder = folder_, record, manifest = manifest_,
                        part = lease_->parts[i]]() -> absl::StatusOr<bool> {
      const Path incoming = IncomingFolder(folder, record.version());
      const int rank = part->index->rank;
      // An earlier job may have written the part. Checking in this order cannot miss a folder that
      // is renamed in between.
      for (const Path& sign :
           {incoming / PartRecordName(rank), PublishedFolder(folder, record.version())}) {
        if (Exists(sign).value_or(false)) return true;
      }
      RDMAD_RETURN_IF_ERROR(disk::MakeFolders(incoming));
      if (rank == 0)
        RDMAD_RETURN_IF_ERROR(CompleteAndWriteRecord(folder, record, *manifest, part->metadata));
      RDMAD_RETURN_IF_ERROR(CheckAllBlocks(*part));
      parts::ShardBytes shards(*part);
      const auto read = std::bind_front(&parts::ShardBytes::Read, &shards);
      RDMAD_RETURN_IF_ERROR(WritePart(incoming, *manifest, *part->index, part->id, read));
      return true;
    };
    Offload(Work::kStore, write, std::move(replies[i]));
  }
}

void PartWriteJob::OnWritten() {
  if (cancelled_) return Fail(NotFound("it has been removed"));
  written_ = true;
  lease_.reset();
  manifest_.reset();
  on_event_();
  Check();
}

void PartWriteJob::Ask(Reply<wire::Saved> reply) {
  if (waiters_.empty()) patience_ = After(kAnswerPatience, [this] { AnswerAll(); });
  waiters_.push_back(std::move(reply));
  if (failed()) return AnswerAll();
  if (written_) Check();
}

void PartWriteJob::Check() {
  if (!publishes()) return AnswerAll();
  if (std::exchange(checking_, true)) return;
  Offload(
      Work::kStore, [folder = folder_, version = version_] { return Publish(folder, version); },
      IfOk<bool>([this](bool published) {
        checking_ = false;
        const bool is_news = !std::exchange(published_, published) && published;
        AnswerAll();
        if (!is_news) return;
        LogInfo("stored %s, in %s",
                catalog::DescribeForLog(model_, version_.run(), version_.number()),
                FormatSeconds(Now() - began_));
        on_event_();
      }));
}

void PartWriteJob::OnError(const absl::Status& error) {
  // NOT_FOUND tells the caller that the version is gone, so it must not be used for a missing file.
  if (cancelled_ || (lease_ == nullptr && !written_))
    return Fail(NotFound("it has been retired or removed"));
  LogWarning("cannot write %s to the store: %s",
             catalog::DescribeForLog(model_, version_.run(), version_.number()),
             Finding::Of(error).ToString());
  Fail(Finding::Of(error).ToError());
}

void PartWriteJob::Fail(const absl::Status& error) {
  ForgetCallbacks();
  failure_ = error;
  lease_.reset();
  manifest_.reset();
  AnswerAll();
  on_event_();
}

void PartWriteJob::AnswerAll() {
  wire::Saved answer;
  answer.set_written(written_ && !checking_);
  if (failed()) *answer.mutable_obstacle() = fabric::ToWire(Finding::Of(failure_));
  for (Reply<wire::Saved>& waiter : std::exchange(waiters_, {})) {
    waiter(absl::IsNotFound(failure_) ? absl::StatusOr<wire::Saved>(failure_) : answer);
  }
}

}  // namespace rdmad::archive
