#pragma once

#include <functional>
#include <optional>
#include <string>

#include "daemon/actor/actor.h"
#include "daemon/catalog/view.h"
#include "daemon/plan/manifest.h"
#include "daemon/pull/dependencies.h"
#include "daemon/pull/relays.h"
#include "daemon/pull/version_choice.h"
#include "daemon/rpc/peer.h"

namespace rdmad::pull {

struct FoundVersion {
  ModelKey model;
  wire::Version version;
  catalog::MembersRef members;
  plan::ManifestRef manifest;

  // Looked into only if a holder is gone, or does not answer. If OK, the documents are those from
  // the store.
  absl::Status in_store = absl::NotFoundError("");
  std::vector<plan::DocumentRef> documents;
  std::vector<Relay> relays;  // In random order. Also looked into only then: see NoteHoldings.

  // These two are as in a VersionChoice.
  std::vector<uint64_t> passed_over;
  bool takes_part = false;
  bool has_fallback = false;  // An older version will do, and may outlast this one's holders.

  std::string Describe() const { return catalog::DescribeVersion(model, version.number()); }
  std::string DescribeForLog() const {
    return catalog::DescribeForLog(model, version.run(), version.number());
  }
  const wire::Process& HolderOf(int rank) const { return catalog::HolderOf(version, rank); }

  // Daemons that should have its documents, and its metadata.
  rpc::Peer RelayPeer(const Dependencies& deps) const;
  rpc::Peer MetadataPeer(const Dependencies& deps) const;

  // The error for a version that needs `holder`, which is gone.
  absl::Status Lost(const wire::Process& holder) const;
};

// Sets `relays` and `has_fallback`. Unless the view is from Catalog::ReadHoldings, it shows no
// relays.
void NoteHoldings(const Dependencies& deps, const catalog::ModelView& view,
                  const VersionQuery& query, FoundVersion& found);

// For the error of a version that went with its holder, as opposed to one that is out of reach.
absl::Status MarkLost(absl::Status error);
bool IsLost(const absl::Status& error);

// Waits, for as long as it lives, until the version that a query means is committed, and gets its
// manifest, and its metadata if the whole is wanted. A version that can never come is an error at
// once.
class VersionSearch final : public Activity {
 public:
  // `on_warning` is called when it starts to wait for the next run. It must not destroy this.
  VersionSearch(const Dependencies& deps, VersionQuery query, Reply<FoundVersion> done,
                std::function<void()> on_warning = nullptr);

  std::string DescribeWait() const { return waiting_for_; }
  absl::Status TimedOut() const;
  const std::string& warning() const { return warning_; }

 private:
  void Look();
  void OnView(const absl::StatusOr<catalog::ModelView>& view);
  void Examine(const catalog::ModelView& view, bool may_recall = true);
  // `retired` is the answer if the holder has let go of it too.
  void Recall(catalog::ModelView view, const absl::Status& retired);
  void WaitForChange(const catalog::ModelView& view, absl::string_view why);
  void TryStore(FoundVersion found);
  void GetManifest(FoundVersion found);
  void GetMetadata(FoundVersion found);
  bool PrefersRelay(const FoundVersion& found) const;
  // `lost` is the error for a holder that is gone, if one is.
  void OnFailure(const FoundVersion& found, const absl::Status& lost, const absl::Status& error);
  void PassOver(const wire::Version& version, const absl::Status& lost);

  const Dependencies& deps_;
  VersionQuery query_;
  Reply<FoundVersion> done_;
  const std::function<void()> on_warning_;
  std::string warning_;
  std::string waiting_for_ = "the catalog has not answered";
  int failures_ = 0;  // To get the documents of the version at hand.
  absl::Time first_failure_;
  std::optional<catalog::VersionId> sought_;  // The version whose missing holders were last called.
  Timer pause_;
};

}  // namespace rdmad::pull
