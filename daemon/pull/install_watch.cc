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

// Empty if it serves that version, or a later one of that run.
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

// A process that is still a trainer of its life means that life's run, whichever client it asks by.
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

// Whether what the replicas serve is an earlier job's than the caller's (CURRENT). A driver may ask
// before its trainer has pushed at all, or just after that has made its last push and ended.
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
      deadline_(After(query_.timeout, [this] {
        OnError(DeadlineExceeded("timed out after %s: %s", FormatSeconds(query_.timeout),
                                 waiting_for_));
      })) {
  Look();
}

void InstallWatch::Look() {
  deps_.catalog.Send(&catalog::Catalog::Read, query_.model,
                     Then<catalog::ModelView>(std::bind_front(&InstallWatch::OnView, this)));
}

void InstallWatch::OnView(const absl::StatusOr<catalog::ModelView>& view) {
  if (!view.ok()) {  // The catalog actor restarted.
    pause_ = After(kWatchRetryPause, [this] { Look(); });
    return;
  }
  const std::string run = MeantRun(query_, *view);
  if (const absl::Status open = catalog::CheckMayFollow(*view->record, run); !open.ok())
    return OnError(open);
  // Until the catalog has settled, a late reader may be missing from it.
  if (view->members->settled && MeansNextRun(query_, *view)) {
    waiting_for_ = absl::StrCat(
        "its trainer has gone, so this waits for the next run. To ask "
        "about the old one, give run=",
        Quote(run));
  } else if (view->members->settled) {
    waiting_for_ = ExplainWait(query_, run, catalog::ListReaders(*view, deps_.clock.NowMicros()));
    if (waiting_for_.empty()) return done_(v1::WaitInstalledResponse());
  } else if (!view->catalog.ok()) {
    waiting_for_ = std::string(view->catalog.message());
  }
  deps_.catalog.Send(&catalog::Catalog::NextHoldings, *view,
                     Then<catalog::ModelView>(std::bind_front(&InstallWatch::OnView, this)));
}

void InstallWatch::OnError(const absl::Status& error) {
  done_(WithContext(error,
                    catalog::DescribeVersion(query_.model, query_.version) + " is not installed"));
}

}  // namespace rdmad::pull
