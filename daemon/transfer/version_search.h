#pragma once

#include <optional>
#include <string>

#include "daemon/actor/actor.h"
#include "daemon/catalog/view.h"
#include "daemon/node_context.h"
#include "daemon/planner/manifest.h"
#include "daemon/relay/relays.h"

namespace rdmad {

// A validated v1::VersionQuery.
struct VersionQuery {
  ModelKey model;
  std::optional<uint64_t> version;
  std::optional<std::string> run;
  absl::Duration timeout;
  std::optional<VersionId> id;  // Exactly that version, which has committed.

  std::string Describe() const;  // "version 7 of model 'policy'", or "model 'policy'".
};

struct FoundVersion {
  ModelKey model;
  wire::Version version;
  MembersRef members;
  ManifestRef manifest;

  // Looked into only if a holder is gone. If OK, the documents are those from the store.
  absl::Status in_store = absl::NotFoundError("");
  std::vector<DocumentRef> documents;
  std::vector<Relay> relays;  // In random order.

  std::string Describe() const { return DescribeVersion(model, version.number()); }
  const wire::Process& HolderOf(int rank) const { return rdmad::HolderOf(version, rank); }

  // Of daemons that should have its documents, and its metadata. Empty for this one.
  std::string RelayAddress(const NodeContext& context) const;
  std::string MetadataAddress(const NodeContext& context) const;

  // The error for a version that needs `holder`, which is gone.
  absl::Status Lost(const wire::Process& holder) const;
};

// Waits, for as long as it lives, until the version that a query means is committed, and gets its
// manifest. A version that can never come is an error at once.
class VersionSearch final : public Activity {
 public:
  VersionSearch(const NodeContext& context, VersionQuery query, Reply<FoundVersion> done);

  std::string DescribeWait() const { return waiting_for_; }

 private:
  void Look();
  void OnView(const absl::StatusOr<ModelView>& view);
  void Examine(const ModelView& view);
  void WaitForChange(const ModelView& view, absl::string_view why);
  void TryStore(FoundVersion found);
  void GetManifest(FoundVersion found);

  const NodeContext& context_;
  const VersionQuery query_;
  Reply<FoundVersion> done_;
  std::string waiting_for_ = "the catalog has not answered";
  int manifest_failures_ = 0;
  Timer pause_;
};

}  // namespace rdmad
