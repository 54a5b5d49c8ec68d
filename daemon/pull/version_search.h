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

  // Checked only if a holder is gone, or does not answer. If OK, `documents` came from the store.
  absl::Status in_store = absl::NotFoundError("");
  std::vector<plan::DocumentRef> documents;
  // In random order. Empty unless a holder has failed: see NoteHoldings.
  std::vector<Relay> relays;

  // `passed_over` and `takes_part` are as in VersionChoice.
  std::vector<uint64_t> passed_over;
  bool takes_part = false;
  bool has_fallback = false;  // An older version would do, and may outlast these holders.

  std::string Describe() const { return catalog::DescribeVersion(model, version.number()); }
  std::string DescribeForLog() const {
    return catalog::DescribeForLog(model, version.run(), version.number());
  }
  const wire::Process& HolderOf(int rank) const { return catalog::HolderOf(version, rank); }

  // The daemon to ask for the version's layouts when a holder fails.
  rpc::Peer RelayPeer(const Dependencies& deps) const;
  // The daemon to ask for the version's metadata.
  rpc::Peer MetadataPeer(const Dependencies& deps) const;

  // The error for a version that needs `holder`, which is gone.
  absl::Status Lost(const wire::Process& holder) const;
};

// Sets `relays` and `has_fallback`. Unless the view is from Catalog::ReadHoldings, it shows no
// relays.
void NoteHoldings(const Dependencies& deps, const catalog::ModelView& view,
                  const VersionQuery& query, FoundVersion& found);

// Marks the error of a version that was lost with its holder, as opposed to one that is only
// unreachable.
absl::Status MarkLost(absl::Status error);
bool IsLost(const absl::Status& error);

// Waits until the version that a query means is committed, and then gets its manifest, and also its
// metadata if the query `wants_whole`. A version that can never come is an error at once. There is
// no timeout: destroy the search to end it.
class VersionSearch final : public Activity {
 public:
  // `on_warning` is called when the search starts to wait for the next run. It must not destroy the
  // search.
  VersionSearch(const Dependencies& deps, VersionQuery query, Reply<FoundVersion> done,
                std::function<void()> on_warning = nullptr);

  std::string DescribeWait() const { return waiting_for_; }
  absl::Status TimedOut() const;
  const std::string& warning() const { return warning_; }

 private:
  void Look();
  void OnView(const absl::StatusOr<catalog::ModelView>& view);
  void Examine(const catalog::ModelView& view, bool may_recall = true);
  // Asks the holder for a version that has just retired. `retired` is the error if the holder has
  // freed it too.
  void Recall(catalog::ModelView view, const absl::Status& retired);
  void WaitForChange(const catalog::ModelView& view, absl::string_view why);
  void TryStore(FoundVersion found);
  void GetManifest(FoundVersion found);
  void GetMetadata(FoundVersion found);
  bool PrefersRelay(const FoundVersion& found) const;
  // `lost` is the error for a holder that is gone, or OK if none is.
  void OnFailure(const FoundVersion& found, const absl::Status& lost, const absl::Status& error);
  void PassOver(const wire::Version& version, const absl::Status& lost);

  const Dependencies& deps_;
  VersionQuery query_;
  Reply<FoundVersion> done_;
  const std::function<void()> on_warning_;
  std::string warning_;
  std::string waiting_for_ = "the catalog has not answered";
  int failures_ = 0;  // Failures to get the current version's documents.
  absl::Time first_failure_;
  std::optional<catalog::VersionId> sought_;  // The version whose missing holders were last called.
  Timer pause_;
};

}  // namespace rdmad::pull
