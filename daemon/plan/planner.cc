#include "daemon/plan/planner.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "daemon/plan/documents.h"

namespace rdmad::plan {
namespace {

// Each cache's size is counted in records, such as shards or copies. Every entry is charged
// kRecordsPerEntry extra, which also bounds the number of entries.
constexpr uint64_t kRecordsPerCache = 2'000'000;
constexpr uint64_t kRecordsPerEntry = 2'000;

constexpr uint64_t kRefusalsPerCache = 256;
constexpr absl::Duration kAbandonmentCheckInterval = absl::Milliseconds(100);

// Whether the error comes from the input alone, and so would come again.
bool IsRefusal(const absl::Status& error) {
  return absl::IsInvalidArgument(error) || absl::IsResourceExhausted(error);
}

size_t CountRecords(const Layout& layout) { return layout.shards.size() + layout.aliases.size(); }
size_t CountRecords(const PartLayout& layout) {
  return layout.shards.size() + layout.aliases.size();
}
size_t CountRecords(const PartIndex& index) { return index.offsets_bytes.size(); }
size_t CountRecords(const Manifest& manifest) { return manifest.CountRecords(); }

// A repeating copy is one record, but the list of its shards takes memory too. Names of unread
// tensors cost only their own bytes, and a record is about 200 bytes.
size_t CountRecords(const Plan& plan) {
  return plan.copies + ((plan.install->bytes.size() - plan.unread_bytes) / 32) +
         (plan.unread_bytes / 200);
}

}  // namespace

template <typename T>
Planner::Memo<T>::Memo() : cache(kRecordsPerCache), refusals(kRefusalsPerCache) {}

template <typename T, typename Make>
void Planner::Memoise(Memo<T>& memo, const std::string& key, Reply<std::shared_ptr<const T>> reply,
                      Make make) {
  using Value = std::shared_ptr<const T>;
  if (Value cached = memo.cache.Find(key)) return reply(std::move(cached));
  if (const auto refusal = memo.refusals.Find(key)) return reply(*refusal);
  const auto [job, is_new] = memo.jobs.try_emplace(key);
  Enlist(job->second.waiters, std::move(reply));
  if (!is_new) return;
  EndWhenAbandoned(memo, key);

  // If a worker finishes after its job was ended, the result is still cached, for a retry.
  const Interest interest = job->second.interest;
  Reply<Value> finish = Then<Value>([&memo, key, interest](absl::StatusOr<Value> made) {
    if (made.ok()) {
      made = memo.cache.Insert(key, *made, CountRecords(**made) + kRecordsPerEntry);
    } else if (IsRefusal(made.status())) {
      memo.refusals.Insert(key, std::make_shared<absl::Status>(made.status()), 1);
    } else if (interest.expired()) {
      return;
    }
    if (auto finished = memo.jobs.extract(key)) {
      for (Reply<Value>& waiter : finished.mapped().waiters) waiter(made);
    }
  });
  make(Reply<Value>(typename Reply<Value>::Callback(std::move(finish)), interest));
}

template <typename T>
void Planner::EndWhenAbandoned(Memo<T>& memo, const std::string& key) {
  memo.jobs.at(key).check = After(kAbandonmentCheckInterval, [this, &memo, key] {
    if (std::ranges::all_of(memo.jobs.at(key).waiters,
                            &Reply<std::shared_ptr<const T>>::abandoned)) {
      memo.jobs.erase(key);
    } else {
      EndWhenAbandoned(memo, key);
    }
  });
}

template <typename Input, typename T, typename Function>
Reply<Input> Planner::Compute(Function work, Reply<T> reply) {
  return Then<Input>([this, work = std::move(work),
                      reply = std::move(reply)](absl::StatusOr<Input> input) mutable {
    if (!input.ok()) return reply(input.status());
    Offload(
        Work::kPlanning,
        [work = std::move(work), value = *std::move(input)] { return work(value); },
        std::move(reply));
  });
}

Planner::Planner(const ActorRef<Planner>& address, ActorRef<Documents> documents,
                 Workspace workspace)
    : Actor(address), documents_(std::move(documents)), workspace_(std::move(workspace)) {}

void Planner::GetLayout(const ContentId& uploaded, Reply<LayoutRef> reply) {
  Memoise(layouts_, uploaded, std::move(reply), [&](Reply<LayoutRef> made) {
    const auto parse = [workspace = workspace_](const DocumentRef& document) {
      return Layout::Parse(*document, workspace);
    };
    documents_.Send(&Documents::Get, uploaded, rpc::Peer(),
                    Compute<DocumentRef>(parse, std::move(made)));
  });
}

void Planner::GetComparedLayout(const ContentId& uploaded, Reply<LayoutRef> reply) {
  // A different ID, so that a pull of the same shards does not get the comparison's plan.
  const ContentId id = uploaded + "/compared";
  Memoise(compared_layouts_, id, std::move(reply), [&](Reply<LayoutRef> made) {
    const auto copy = [id, workspace =
                               workspace_](const LayoutRef& layout) -> absl::StatusOr<LayoutRef> {
      RDMAD_ASSIGN_OR_RETURN(const auto room,
                             workspace.Reserve(layout->memory_bytes, "the layout"));
      auto compared = std::make_shared<Layout>(*layout);
      compared->id = id;
      compared->only_compared = true;
      return compared;
    };
    GetLayout(uploaded, Compute<LayoutRef>(copy, std::move(made)));
  });
}

void Planner::GetPartIndex(const ContentId& uploaded, int rank, int world_size,
                           Reply<PartIndexRef> reply) {
  const std::string key = absl::StrCat(rank, "/", world_size, "/", uploaded);
  Memoise(part_indexes_, key, std::move(reply), [&](Reply<PartIndexRef> made) {
    const auto generalise = [rank, world_size, workspace = workspace_](
                                const LayoutRef& layout) -> absl::StatusOr<PartLayoutRef> {
      // Both forms are in memory for a while.
      RDMAD_ASSIGN_OR_RETURN(const auto room,
                             workspace.Reserve(2 * layout->memory_bytes, "the layout"));
      return PartLayout::Generalise(*layout, rank, world_size);
    };
    const auto index = [rank](const PartLayoutRef& layout) {
      return std::make_shared<const PartIndex>(layout, rank);
    };
    auto share = [this, next = Compute<PartLayoutRef>(index, std::move(made))](
                     const absl::StatusOr<PartLayoutRef>& layout) mutable {
      if (!layout.ok()) return next(layout.status());
      Share(*layout, std::move(next));
    };
    GetLayout(uploaded, Compute<LayoutRef>(generalise, Then<PartLayoutRef>(std::move(share))));
  });
}

void Planner::GetManifest(const std::vector<LayoutSource>& by_rank, Reply<ManifestRef> reply) {
  std::vector<ContentId> ids;
  ids.reserve(by_rank.size());
  for (const LayoutSource& source : by_rank) ids.push_back(source.id);
  Memoise(manifests_, Manifest::IdOf(ids), std::move(reply), [&](Reply<ManifestRef> made) {
    const auto build = [workspace = workspace_](const std::vector<PartLayoutRef>& layouts) {
      return Manifest::Build(layouts, workspace);
    };
    std::vector<Reply<PartLayoutRef>> replies =
        Gather(by_rank.size(), Compute<std::vector<PartLayoutRef>>(build, std::move(made)));
    for (size_t rank = 0; rank < by_rank.size(); ++rank) {
      GetPartLayout(by_rank[rank], std::move(replies[rank]));
    }
  });
}

void Planner::GetPlan(const ManifestRef& manifest, const LayoutRef& wants,
                      const std::vector<Reach>& reach_by_rank, const Arrangements& arrangements,
                      Reply<PlanRef> reply) {
  std::string key = manifest->id() + wants->id;
  for (const Reach reach : reach_by_rank) key.push_back(static_cast<char>(reach));
  for (const auto& [rank, arrangement] : arrangements)
    absl::StrAppend(&key, rank, ":", arrangement->document()->id);
  Memoise(plans_, key, std::move(reply), [&](Reply<PlanRef> made) {
    Offload(
        Work::kPlanning,
        [=, workspace = workspace_] {
          return BuildPlan(*manifest, *wants, reach_by_rank, workspace, arrangements);
        },
        std::move(made));
  });
}

void Planner::GetPartLayout(const LayoutSource& source, Reply<PartLayoutRef> reply) {
  Memoise(part_layouts_, source.id, std::move(reply), [&](Reply<PartLayoutRef> made) {
    const auto parse = [workspace = workspace_](const DocumentRef& document) {
      return PartLayout::Parse(document, workspace);
    };
    documents_.Send(&Documents::Get, source.id, source.peer,
                    Compute<DocumentRef>(parse, std::move(made)));
  });
}

// Makes a local rank's layout available to peers, and answers with the single copy that all local
// ranks share.
void Planner::Share(const PartLayoutRef& layout, Reply<PartLayoutRef> reply) {
  const PartLayoutRef shared = part_layouts_.cache.Insert(layout->document->id, layout,
                                                          CountRecords(*layout) + kRecordsPerEntry);
  documents_.Send(&Documents::Add, shared->document,
                  std::move(reply).From<DocumentRef>([shared](DocumentRef kept) {
                    // Peers download `kept`, so it must last as long as the layout does.
                    auto both = std::make_shared<std::pair<PartLayoutRef, DocumentRef>>(
                        shared, std::move(kept));
                    return PartLayoutRef(both, shared.get());
                  }));
}

}  // namespace rdmad::plan
