#include "daemon/disk/deposit.h"

#include <algorithm>
#include <set>
#include <utility>

#include "daemon/disk/part_writer.h"
#include "daemon/fabric/messages.h"
#include "daemon/gpu/movement.h"
#include "daemon/log.h"
#include "daemon/planner/planner.h"

namespace rdmad {
namespace {

using disk::Path;

// Well below the caller's timeout, so that a slow disk is not taken for a dead node.
constexpr absl::Duration kAnswerPatience = absl::Seconds(2);

absl::Status WriteRecord(const Path& model_folder, wire::StoredVersion record,
                         const Manifest& manifest, const DocumentRef& metadata) {
  std::set<const Document*> documents = {metadata.get()};
  for (int rank = 0; rank < manifest.world_size(); ++rank) {
    documents.insert(manifest.layout(rank)->document.get());
  }
  documents.erase(nullptr);
  for (const Document* document : documents) record.add_documents(document->bytes);

  return disk::WriteVersionRecord(disk::IncomingFolder(model_folder, record.version()), record);
}

// Returns whether the version is published.
absl::StatusOr<bool> Publish(const Path& model_folder, const wire::Version& version) {
  const Path published = disk::PublishedFolder(model_folder, version);
  RDMAD_ASSIGN_OR_RETURN(const bool exists, disk::Exists(published));
  if (exists) return true;
  const Path incoming = disk::IncomingFolder(model_folder, version);
  RDMAD_ASSIGN_OR_RETURN(const auto names, disk::ListNames(incoming));
  if (!disk::HasVersionRecord(names)) return Aborted("it was removed from the store");
  for (int rank = 0; rank < version.parts_size(); ++rank) {
    if (!std::ranges::binary_search(names, disk::PartRecordName(rank))) return false;
  }
  RDMAD_RETURN_IF_ERROR(disk::Rename(incoming, published));
  return true;
}

}  // namespace

Deposit::Deposit(const NodeContext& context, ModelKey model, wire::Version version,
                 MembersRef members, bool persistent, std::function<void()> on_event)
    : Activity(context.archive.mailbox()),
      context_(context),
      model_(std::move(model)),
      version_(std::move(version)),
      members_(std::move(members)),
      persistent_(persistent),
      on_event_(std::move(on_event)),
      folder_(disk::ModelFolder(context.config.store, model_)) {
  std::vector<uint64_t> parts;
  for (const wire::Version::Part& part : version_.parts()) {
    if (context.IsSelf(version_.holders(static_cast<int>(part.holder()))))
      parts.push_back(part.id());
  }
  context.versions.Send(&Versions::Grant, std::move(parts), LeaseTerms{.holder = "the store"},
                        IfOk<LeaseRef>([this](LeaseRef lease) {
                          lease_ = std::move(lease);
                          GetManifest();
                        }));
}

void Deposit::GetManifest() {
  context_.planner.Send(&Planner::GetManifest, ListLayoutSources(context_, version_, *members_),
                        IfOk<ManifestRef>([this](ManifestRef manifest) {
                          manifest_ = std::move(manifest);
                          if (may_start_) Write();
                        }));
}

void Deposit::Start() {
  if (!std::exchange(may_start_, true) && manifest_ != nullptr) Write();
}

void Deposit::Cancel() {
  if (std::exchange(cancelled_, true) || failed()) return;
  const bool workers_are_busy = is_writing() && may_start_ && manifest_ != nullptr;
  if (!workers_are_busy) Fail(NotFound("it has been removed"));
}

void Deposit::Write() {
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
      const Path incoming = disk::IncomingFolder(folder, record.version());
      const int rank = part->index->rank;
      // An earlier deposit may have done it. In this order, a rename cannot come between.
      for (const Path& sign : {incoming / disk::PartRecordName(rank),
                               disk::PublishedFolder(folder, record.version())}) {
        if (disk::Exists(sign).value_or(false)) return true;
      }
      RDMAD_RETURN_IF_ERROR(disk::MakeFolders(incoming));
      if (rank == 0) RDMAD_RETURN_IF_ERROR(WriteRecord(folder, record, *manifest, part->metadata));
      std::vector<std::byte> buffer;
      const auto read = [&](uint64_t offset, uint64_t size) {
        return ReadOnHost({part->segment, offset, size}, buffer);
      };
      RDMAD_RETURN_IF_ERROR(disk::WritePart(incoming, *manifest, *part->index, part->id, read));
      return true;
    };
    Offload(Work::kStore, write, std::move(replies[i]));
  }
}

void Deposit::OnWritten() {
  if (cancelled_) return Fail(NotFound("it has been removed"));
  written_ = true;
  lease_.reset();
  manifest_.reset();
  on_event_();
  Check();
}

void Deposit::Ask(Reply<wire::Saved> reply) {
  if (waiters_.empty()) patience_ = After(kAnswerPatience, [this] { AnswerAll(); });
  waiters_.push_back(std::move(reply));
  if (failed()) return AnswerAll();
  if (written_) Check();
}

void Deposit::Check() {
  if (!publishes()) return AnswerAll();
  if (std::exchange(checking_, true)) return;
  Offload(
      Work::kStore, [folder = folder_, version = version_] { return Publish(folder, version); },
      IfOk<bool>([this](bool published) {
        checking_ = false;
        const bool is_news = !std::exchange(published_, published) && published;
        AnswerAll();
        if (!is_news) return;
        LogInfo("stored %s, in %s", DescribeForLog(model_, version_.run(), version_.number()),
                FormatSeconds(Now() - began_));
        on_event_();
      }));
}

void Deposit::OnError(const absl::Status& error) {
  // NOT_FOUND tells the caller that the version is gone, which a missing file does not show.
  if (cancelled_ || (lease_ == nullptr && !written_))
    return Fail(NotFound("it has been retired or removed"));
  LogWarning("cannot write %s to the store: %s",
             DescribeForLog(model_, version_.run(), version_.number()),
             Finding::Of(error).ToString());
  Fail(Finding::Of(error).ToError());
}

void Deposit::Fail(const absl::Status& error) {
  ForgetCallbacks();
  failure_ = error;
  lease_.reset();
  manifest_.reset();
  AnswerAll();
  on_event_();
}

void Deposit::AnswerAll() {
  wire::Saved answer;
  answer.set_written(written_ && !checking_);
  if (failed()) *answer.mutable_obstacle() = ToWire(Finding::Of(failure_));
  for (Reply<wire::Saved>& waiter : std::exchange(waiters_, {})) {
    waiter(absl::IsNotFound(failure_) ? absl::StatusOr<wire::Saved>(failure_) : answer);
  }
}

}  // namespace rdmad
