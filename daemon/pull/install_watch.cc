#include "daemon/pull/install_watch.h"

#include <algorithm>
#include <map>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "common/units.h"
#include "daemon/base/limits.h"
#include "daemon/catalog/catalog.h"
#include "daemon/catalog/lives.h"
#include "daemon/catalog/summary.h"

namespace rdmad::pull {
namespace {

using ListedReader = v1::VersionInfo::Reader;

constexpr absl::Duration kWatchRetryPause = absl::Milliseconds(200);
constexpr size_t kLateListed = 8;

// Empty if the reader serves `version`, or a later version of `run`.
std::string ExplainLag(const ListedReader& reader, const std::string& run, uint64_t version) {
  if (!reader.has_version()) return "has installed nothing";
  if (reader.run() == run && reader.version() >= version) return "";
  return absl::StrCat("serves version ", reader.version(),
                      reader.run() == run ? "" : " of " + catalog::DescribeRun(reader.run()));
}

std::string DescribeReader(const ListedReader& reader) {
  return absl::StrCat(Printable(reader.client()), " on node ", Quote(reader.node()));
}

std::string ExplainGroupLag(const std::vector<ListedReader>& ranks, const std::string& run,
                            uint64_t version) {
  if (ranks.empty()) return "has no reader";
  std::set<int> present;
  for (const ListedReader& reader : ranks) {
    present.insert(reader.rank());
    if (const std::string lag = ExplainLag(reader, run, version); !lag.empty()) {
      return absl::StrCat("waits for rank ", reader.rank(), " (", DescribeReader(reader),
                          "), which ", lag);
    }
  }
  std::vector<int> absent;
  for (int rank = 0; rank < std::min(ranks.front().size(), kMaxGroupSize); ++rank) {
    if (!present.contains(rank)) absent.push_back(rank);
  }
  return absent.empty() ? "" : absl::StrCat("lacks ", FormatRanks(absent));
}

// Who is late. Empty if enough replicas serve the version.
std::string ExplainWait(const InstallQuery& query, const std::string& run,
                        const std::vector<ListedReader>& readers) {
  size_t replicas = 0;
  std::vector<std::string> late;
  const auto count = [&](const std::string& who, const std::string& lag) {
    ++replicas;
    if (!lag.empty()) late.push_back(absl::StrCat(who, " ", lag));
  };
  std::map<std::string, std::vector<ListedReader>> groups;
  for (const std::string& group : query.groups) groups[group];
  for (const ListedReader& reader : readers) {
    if (!query.groups.empty() && !query.groups.contains(reader.group())) continue;
    if (reader.group().empty()) {
      count(DescribeReader(reader), ExplainLag(reader, run, query.version));
    } else {
      groups[reader.group()].push_back(reader);
    }
  }
  for (const auto& [group, ranks] : groups) {
    count("group " + Quote(group), ExplainGroupLag(ranks, run, query.version));
  }
  const size_t needed = query.count > 0 ? query.count : std::max<size_t>(replicas, 1);
  const size_t serving = replicas - late.size();
  if (serving >= needed) return "";
  return absl::StrFormat("%d of %d replicas serve it; %s", serving, needed,
                         late.empty() ? "no other is connected" : ListSome(late, kLateListed));
}

// A process that is still a trainer means its own life's run, whichever client it calls through.
std::string MeantRun(const InstallQuery& query, const catalog::ModelView& view) {
  if (query.run) return *query.run;
  const auto is_caller = [&](const catalog::Lives::Trainer& rank) {
    return rank.entry.process() == query.process;
  };
  const wire::Life* own = catalog::FindLife(*view.record, query.pushed_life);
  if (own != nullptr && std::ranges::any_of(catalog::Lives(view).TrainersOf(*own), is_caller)) {
    return own->run();
  }
  return view.record->runs().empty() ? "" : *view.record->runs().rbegin();
}

// Whether the replicas are serving an earlier job than the caller's (CURRENT). A driver may ask
// before its trainer has pushed at all, or just after its trainer has made the last push and
// exited.
bool MeansNextRun(const InstallQuery& query, const catalog::ModelView& view) {
  const catalog::Lives lives(view);
  const std::vector<wire::Life> listed = lives.List();
  if (query.run || listed.empty()) return false;
  const wire::Life& last = listed.back();
  if (last.id() == query.pushed_life || !catalog::IsLoop(last) || lives.IsAlive(last)) return false;
  return last.has_death() || query.version < view.record->highest();
}

}  // namespace

InstallWatch::InstallWatch(const Dependencies& deps, InstallQuery query,
                           Reply<v1::WaitInstalledResponse> done)
    : Activity(deps.pull_service.mailbox()),
      deps_(deps),
      query_(std::move(query)),
      done_(std::move(done)),
      follower_(mailbox(), deps.catalog, catalog::HoldingTopic(query_.model), /*afresh=*/true,
                std::bind_front(&InstallWatch::OnHoldings, this)),
      deadline_(After(query_.timeout, [this] {
        const std::string why = Explain();
        if (why.empty()) return done_(v1::WaitInstalledResponse());
        OnError(DeadlineExceeded("timed out after %s: %s", FormatSeconds(query_.timeout), why));
      })) {
  Look();
}

void InstallWatch::Look() {
  view_.reset();
  deps_.catalog.Send(&catalog::Catalog::Read, query_.model,
                     looking_.emplace(mailbox()).Then<catalog::ModelView>(
                         std::bind_front(&InstallWatch::OnView, this)));
}

void InstallWatch::OnView(const absl::StatusOr<catalog::ModelView>& view) {
  if (!view.ok()) {  // The catalog actor restarted.
    view_.reset();
    pause_ = After(kWatchRetryPause, [this] { Look(); });
    return;
  }
  const std::string run = MeantRun(query_, *view);
  if (const absl::Status open = catalog::CheckMayFollow(*view->record, run); !open.ok())
    return OnError(open);
  const bool counts_hold = view_ && view_->members == view->members && run_ == run;
  view_ = *view;
  run_ = run;
  if (!counts_hold && holdings_ != nullptr) {
    by_group_.clear();
    serving_groups_ = 0;
    for (const auto& [node, holding] : *holdings_) Count(*holding, +1);
  }
  FinishIfEnough();
  deps_.catalog.Send(
      &catalog::Catalog::NextChange, query_.model, view->serial,
      looking_->Then<catalog::ModelView>(std::bind_front(&InstallWatch::OnView, this)));
}

void InstallWatch::OnHoldings(const catalog::TopicNews& news) {
  if (news.whole) {
    holdings_ = std::make_shared<catalog::HoldingsByNode>();
    Look();  // An earlier view may list some of these nodes as gone.
  }
  for (const auto& [node, value] : news.values) {
    if (const auto before = holdings_->extract(node)) Count(*before.mapped(), -1);
    const auto holding = catalog::Decode<wire::Holding>(value ? &*value : nullptr);
    if (holding == nullptr || holding->node().node() != node) continue;
    (*holdings_)[node] = holding;
    Count(*holding, +1);
  }
  FinishIfEnough();
}

bool InstallWatch::Readers::MayServe() const {
  return late == 0 && !sizes.empty() &&
         std::cmp_greater_equal(sizes.size(), std::min(*sizes.begin(), kMaxGroupSize));
}

void InstallWatch::Count(const wire::Holding& holding, int change) {
  if (!view_ || view_->members->IsGone(holding.node())) return;
  for (const wire::Holding::Reader& reader : holding.readers()) {
    const std::string& group = reader.group();
    if (!reader.connected() || (!query_.groups.empty() && !query_.groups.contains(group))) continue;
    Readers& readers = by_group_[group];
    if (!group.empty() && readers.MayServe()) --serving_groups_;
    if (change > 0) {
      readers.sizes.insert(reader.size());
    } else {
      readers.sizes.extract(reader.size());
    }
    if (reader.version_id() == 0 || reader.run() != run_ ||
        reader.version_number() < query_.version) {
      readers.late += change;
    }
    if (!group.empty() && readers.MayServe()) ++serving_groups_;
    if (readers.sizes.empty()) by_group_.erase(group);
  }
}

bool InstallWatch::MayBeEnough() const {
  size_t replicas = by_group_.size();
  size_t serving = serving_groups_;
  if (const auto alone = by_group_.find(""); alone != by_group_.end()) {
    replicas += alone->second.sizes.size() - 1;
    serving += alone->second.sizes.size() - alone->second.late;
  }
  return serving >= (query_.count > 0 ? query_.count : std::max(replicas, query_.groups.size()));
}

void InstallWatch::FinishIfEnough() {
  if (MayBeEnough() && Explain().empty()) done_(v1::WaitInstalledResponse());
}

// Empty if enough replicas serve the version.
std::string InstallWatch::Explain() const {
  if (!view_) return "the catalog has not answered";
  // Until the catalog has settled, a late reader may be missing from it.
  if (!view_->members->settled || holdings_ == nullptr) return catalog::ExplainDoubt(*view_);
  if (MeansNextRun(query_, *view_)) {
    return absl::StrCat(
        "its trainer has gone, so this waits for the next run. To ask about the old one, give run=",
        Quote(run_));
  }
  catalog::ModelView view = *view_;
  view.holdings = holdings_;
  return ExplainWait(query_, run_, catalog::ListReaders(view, deps_.clock.NowMicros()));
}

void InstallWatch::OnError(const absl::Status& error) {
  done_(WithContext(error,
                    catalog::DescribeVersion(query_.model, query_.version) + " is not installed"));
}

}  // namespace rdmad::pull
