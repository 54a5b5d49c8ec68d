#include "daemon/pull/version_search.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/text.h"
#include "common/units.h"
#include "daemon/archive/archive.h"
#include "daemon/base/log.h"
#include "daemon/catalog/catalog.h"
#include "daemon/plan/documents.h"
#include "daemon/plan/planner.h"
#include "transports/finding.h"

namespace rdmad::pull {
namespace {

// Retries of a version's layouts or metadata, which alternate between holders and relays.
constexpr int kMaxDocumentFailures = 5;
constexpr absl::Duration kObituaryPatience = absl::Seconds(15);  // Above kSessionLifetime.
constexpr absl::Duration kSearchRetryInterval = absl::Milliseconds(200);
constexpr absl::Duration kInquiryInterval = absl::Milliseconds(500);

constexpr absl::string_view kLostPayload = "rdmad/lost";

bool HasFallback(const Dependencies& deps, const catalog::ModelView& view,
                 const VersionQuery& query, const wire::Version& found) {
  const auto has_same_holders = [&](const wire::Version& older) {
    return std::ranges::equal(older.holders(), found.holders(), {}, &wire::Process::incarnation,
                              &wire::Process::incarnation);
  };
  // A subscription asks for the newest version by its ID.
  return (query.wants_newest() || query.id) &&
         std::ranges::any_of(view.record->versions(), [&](const wire::Version& older) {
           return older.sequence() < found.sequence() &&
                  (older.run() == found.run() || older.durable()) &&
                  (!has_same_holders(older) || !deps.store.empty() ||
                   !ListRelays(view, catalog::IdOf(older)).empty());
         });
}

// Whether some of the version is on no node, and not in the store.
bool HasGap(const FoundVersion& found) {
  if (found.in_store.ok() || !found.relays.empty()) return false;
  const auto is_gone = [&](const plan::TileSource& source) {
    return found.members->IsGone(found.HolderOf(source.rank));
  };
  std::set<const plan::Tiling*> seen;
  return std::ranges::any_of(found.manifest->tensors(), [&](const plan::Manifest::Tensor& tensor) {
    return seen.insert(tensor.tiling).second &&
           std::ranges::any_of(*tensor.tiling, [&](const plan::Tile& tile) {
             return std::ranges::all_of(tile.sources, is_gone);
           });
  });
}

}  // namespace

void NoteHoldings(const Dependencies& deps, const catalog::ModelView& view,
                  const VersionQuery& query, FoundVersion& found) {
  found.has_fallback = HasFallback(deps, view, query, found.version);
  found.relays = ListRelays(view, catalog::IdOf(found.version));
  OrderRelays(found.relays, /*plan=*/0, deps.runtime);
}

absl::Status MarkLost(absl::Status error) {
  error.SetPayload(kLostPayload, absl::Cord());
  return error;
}

bool IsLost(const absl::Status& error) { return error.GetPayload(kLostPayload).has_value(); }

rpc::Peer FoundVersion::RelayPeer(const Dependencies& deps) const {
  if (relays.empty() || deps.IsSelf(relays.front().process)) return {};
  return rpc::Peer::Of(relays.front().process, relays.front().address);
}

rpc::Peer FoundVersion::MetadataPeer(const Dependencies& deps) const {
  if (deps.IsSelf(HolderOf(0))) return {};
  const wire::Member* member = members->Find(HolderOf(0));
  return member != nullptr ? rpc::Peer::Of(*member) : RelayPeer(deps);
}

absl::Status FoundVersion::Lost(const wire::Process& holder) const {
  if (!in_store.ok() && !absl::IsNotFound(in_store)) {
    return MarkLost({in_store.code(), absl::StrCat("only the store has it, and ",
                                                   Finding::Of(in_store).ToString())});
  }
  if (catalog::IsOnlyInStore(version)) {
    return MarkLost(Unavailable("only the store has it, and this node does not see it there"));
  }
  return MarkLost(
      Unavailable("node %s, which held it, has died, restarted or left; push a new version",
                  Quote(holder.node())));
}

VersionSearch::VersionSearch(const Dependencies& deps, VersionQuery query, Reply<FoundVersion> done,
                             std::function<void()> on_warning)
    : Activity(deps.pull_service.mailbox()),
      deps_(deps),
      query_(std::move(query)),
      done_(std::move(done)),
      on_warning_(std::move(on_warning)) {
  Look();
}

absl::Status VersionSearch::TimedOut() const {
  return DeadlineExceeded("timed out after %s: %s", FormatSeconds(query_.timeout), waiting_for_);
}

void VersionSearch::Look() {
  deps_.catalog.Send(query_.id ? &catalog::Catalog::Read : &catalog::Catalog::Inquire, query_.model,
                     Then<catalog::ModelView>([this](const auto& view) { OnView(view); }));
}

void VersionSearch::OnView(const absl::StatusOr<catalog::ModelView>& view) {
  if (view.ok() && !view->shut_out.ok()) return done_(view->shut_out);
  if (view.ok()) return Examine(*view);
  pause_ = After(kSearchRetryInterval, [this] { Look(); });  // The catalog actor restarted.
}

void VersionSearch::Examine(const catalog::ModelView& view, bool may_recall) {
  if (query_.wants_newest() && !view.confirmed) {  // CURRENT
    return WaitForChange(
        view,
        absl::StrCat("cannot tell which version is the newest, as ", catalog::ExplainDoubt(view),
                     ". A version that is asked for by its number can still be pulled"));
  }
  absl::StatusOr<VersionChoice> choice = ChooseVersion(view, query_);
  if (may_recall && absl::IsNotFound(choice.status()) && WasOutrun(*view.record, query_))
    return Recall(view, choice.status());
  if (!choice.ok()) return done_(choice.status());
  if (!choice->warning.empty()) {
    if (std::exchange(warning_, choice->warning).empty() && on_warning_) on_warning_();
    return WaitForChange(view, choice->warning);
  }
  warning_.clear();
  const wire::Version* version = choice->version;
  if (version == nullptr) {
    if (!choice->passed_over.empty()) return done_(query_.why_lost);
    return WaitForChange(
        view, view.catalog.ok() ? catalog::ExplainAbsence(*view.record, query_.version, query_.run)
                                : view.catalog.message());
  }
  const auto missing = std::ranges::find_if(version->holders(), [&](const wire::Process& holder) {
    return view.members->Find(holder) == nullptr && !deps_.IsSelf(holder);
  });
  const bool is_whole = missing == version->holders().end();
  if (!is_whole && !version->addresses().empty() &&
      std::exchange(sought_, catalog::IdOf(*version)) != catalog::IdOf(*version)) {
    waiting_for_ = absl::StrCat("node ", Quote(missing->node()), " has not answered");
    return deps_.catalog.Send(&catalog::Catalog::Seek, query_.model, *version,
                              Then<void>([this](const absl::Status&) { Look(); }));
  }
  const bool is_stored = version->durable() && !deps_.store.empty();
  if (!is_whole && !view.members->settled && !is_stored) {
    return WaitForChange(view, absl::StrCat("node ", Quote(missing->node()), " has not rejoined"));
  }
  FoundVersion found = {.model = query_.model,
                        .version = *version,
                        .members = view.members,
                        .passed_over = std::move(choice->passed_over),
                        .takes_part = choice->takes_part};
  if (!found.passed_over.empty() && failures_ == 0) {
    LogWarning(
        "passing over version %s for %s: %s", absl::StrJoin(found.passed_over, " and "),
        found.DescribeForLog(),
        query_.why_lost.ok() ? "the store's copy cannot be read" : query_.why_lost.message());
  }
  NoteHoldings(deps_, view, query_, found);
  if (is_whole && failures_ == 0) return GetManifest(std::move(found));
  auto on_holdings = [this, found = std::move(found), needs_store = !is_whole || is_stored](
                         const absl::StatusOr<catalog::ModelView>& fuller) mutable {
    if (!fuller.ok()) return OnView(fuller);
    NoteHoldings(deps_, *fuller, query_, found);
    needs_store ? TryStore(std::move(found)) : GetManifest(std::move(found));
  };
  deps_.catalog.Send(&catalog::Catalog::ReadHoldings, query_.model,
                     Then<catalog::ModelView>(std::move(on_holdings)));
}

void VersionSearch::Recall(catalog::ModelView view, const absl::Status& retired) {
  const wire::Process& holder = catalog::HolderOf(*view.record->versions().rbegin(), 0);
  const wire::Member* member = view.members->Find(holder);
  if (member == nullptr) return done_(retired);
  const rpc::Peer peer = deps_.IsSelf(holder) ? rpc::Peer() : rpc::Peer::Of(*member);
  waiting_for_ = absl::StrCat("node ", Quote(holder.node()), " has not answered");

  wire::Request request;
  request.mutable_recall()->set_name_space(query_.model.name_space);
  request.mutable_recall()->set_model(query_.model.model);
  request.mutable_recall()->set_number(query_.version.value_or(0));
  auto on_answer = [this, view = std::move(view),
                    retired](const absl::StatusOr<wire::Response>& answer) mutable {
    view.record = answer.ok() ? Relist(*view.record, query_, answer->recalled()) : nullptr;
    view.record == nullptr ? done_(retired) : Examine(view, /*may_recall=*/false);
  };
  deps_.peers.Call(peer, std::move(request), Then<wire::Response>(std::move(on_answer)),
                   rpc::kPingTimeout);
}

void VersionSearch::TryStore(FoundVersion found) {
  waiting_for_ = "the store has not answered";
  deps_.archive.Send(&archive::Archive::LoadDocuments, found.model, found.version,
                     Then<std::vector<plan::DocumentRef>>([this, found](auto documents) mutable {
                       found.in_store = documents.status();
                       if (documents.ok()) found.documents = *std::move(documents);
                       GetManifest(std::move(found));
                     }));
}

void VersionSearch::WaitForChange(const catalog::ModelView& view, absl::string_view why) {
  waiting_for_ = std::string(why);
  sought_.reset();
  if (!view.catalog.ok()) {  // Only peers can report a change now, so poll them.
    pause_ = After(kInquiryInterval, [this] { Look(); });
    return;
  }
  deps_.catalog.Send(&catalog::Catalog::NextChange, query_.model, view.serial,
                     Then<catalog::ModelView>([this](const auto& next) { OnView(next); }));
}

void VersionSearch::GetManifest(FoundVersion found) {
  absl::Status lost;
  std::vector<std::string> asked;
  for (const wire::Process& holder : found.version.holders()) {
    if (deps_.IsSelf(holder)) continue;
    if (found.members->Find(holder) == nullptr) {
      lost.Update(found.Lost(holder));
    } else {
      asked.push_back(Quote(holder.node()));
    }
  }
  std::vector<plan::LayoutSource> sources =
      plan::ListLayoutSources(deps_.self, found.version, *found.members);
  for (plan::LayoutSource& source : sources) {
    if (source.peer.is_local() || PrefersRelay(found)) source.peer = found.RelayPeer(deps_);
  }

  const std::string whom = asked.empty() ? "this node" : "node " + ListSome(asked);
  waiting_for_ = absl::StrCat(whom, " has not delivered its layout");
  auto on_manifest = [this, found = std::move(found), lost,
                      whom](absl::StatusOr<plan::ManifestRef> manifest) mutable {
    if (!manifest.ok()) {
      return OnFailure(found, lost,
                       WithContext(manifest.status(), "cannot get its layout from " + whom));
    }
    found.manifest = *std::move(manifest);
    const bool is_lost = !lost.ok() && query_.wants_whole && found.has_fallback && HasGap(found);
    is_lost ? PassOver(found.version, lost) : GetMetadata(std::move(found));
  };
  deps_.planner.Send(&plan::Planner::GetManifest, std::move(sources),
                     Then<plan::ManifestRef>(std::move(on_manifest)));
}

void VersionSearch::GetMetadata(FoundVersion found) {
  if (!query_.wants_whole || found.version.metadata().empty()) return done_(std::move(found));
  const wire::Process& holder = found.HolderOf(0);
  const std::string whom = "node " + Quote(holder.node());
  const absl::Status lost =
      found.members->Find(holder) == nullptr ? found.Lost(holder) : absl::OkStatus();
  const rpc::Peer peer = PrefersRelay(found) ? found.RelayPeer(deps_) : found.MetadataPeer(deps_);
  const std::string id = found.version.metadata();
  waiting_for_ = absl::StrCat(whom, " has not delivered its metadata");
  auto on_metadata = [this, found = std::move(found), lost,
                      whom](absl::StatusOr<plan::DocumentRef> metadata) mutable {
    if (!metadata.ok()) {
      return OnFailure(found, lost,
                       WithContext(metadata.status(), "cannot get its metadata from " + whom));
    }
    found.documents.push_back(*std::move(metadata));
    done_(std::move(found));
  };
  deps_.documents.Send(&plan::Documents::Get, id, peer,
                       Then<plan::DocumentRef>(std::move(on_metadata)));
}

// Every other retry asks a relay, since a holder may have died without the catalog knowing yet.
bool VersionSearch::PrefersRelay(const FoundVersion& found) const {
  return failures_ % 2 == 1 && !found.relays.empty();
}

void VersionSearch::OnFailure(const FoundVersion& found, const absl::Status& lost,
                              const absl::Status& error) {
  if (failures_++ == 0) first_failure_ = Now();
  const bool give_up = failures_ > kMaxDocumentFailures;
  if (!lost.ok() && (give_up || found.relays.empty())) return PassOver(found.version, lost);
  // Keep trying until the catalog has had time to declare the holder dead, since an older version
  // will then do.
  const bool awaits_obituary = found.has_fallback && absl::IsUnavailable(error) &&
                               Now() < first_failure_ + kObituaryPatience;
  if (give_up && !awaits_obituary) return done_(Unavailable("%s", error.message()));
  waiting_for_ = std::string(error.message());
  pause_ = After(kSearchRetryInterval, [this] { Look(); });
}

void VersionSearch::PassOver(const wire::Version& version, const absl::Status& lost) {
  if (!query_.wants_newest()) return done_(lost);
  query_.PassOver(version, lost);
  failures_ = 0;
  Look();
}

}  // namespace rdmad::pull
