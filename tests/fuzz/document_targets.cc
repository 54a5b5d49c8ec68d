// Layouts, piece lists and plans, through everything that is computed from them.
#include <array>

#include "client/pull/install.h"
#include "common/check.h"
#include "daemon/plan/piece_list.h"
#include "daemon/plan/replan.h"
#include "tests/fuzz/targets.h"
#include "tests/support/daemon_names.h"
#include "tests/support/rank_weights.h"

namespace rdmad::test {
namespace {

constexpr int kRanks = 2;
constexpr int64_t kRows = 6;
// A larger model is legal, and only slow to plan.
constexpr uint64_t kLargestPlannedBytes = 16 * kGiB;

std::string LayoutOf(const RankWeights& weights) {
  return tensors::SerialiseLayout(*tensors::CheckShards(weights.shards()));
}

RankWeights Trainer() { return RankWeights(SmallModel(kRows), 0, kRanks); }
RankWeights Reader() { return RankWeights(SmallModel(kRows, /*matrix_cut=*/1), 1, kRanks); }

PartLayoutRef TrainersPart() {
  return PartLayout::Generalise(**Layout::Parse(Document(LayoutOf(Trainer()))), 0, kRanks);
}

ManifestRef UsualManifest() { return *Manifest::Build({TrainersPart(), TrainersPart()}); }

absl::StatusOr<PlanRef> PlanFor(const Manifest& manifest, const Layout& wants) {
  return BuildPlan(manifest, wants, std::vector(manifest.world_size(), Reach::kRemote));
}

PlanRef UsualPlan() {
  return *PlanFor(*UsualManifest(), **Layout::Parse(Document(LayoutOf(Reader()))));
}

// Whatever a reader's node plans, the holder must accept.
void RequireServable(const Manifest& manifest, const absl::StatusOr<PlanRef>& plan) {
  if (!plan.ok()) return;
  for (const Piece& piece : (*plan)->pieces) {
    const PartIndex part(manifest.layout(piece.rank), piece.rank);
    const absl::StatusOr<PieceLocation> location = LocatePiece(part, piece.cuts);
    RDMAD_CHECK(location.ok() && location->size_bytes == piece.size_bytes);
  }
}

void PlanEverything(const absl::StatusOr<ManifestRef>& manifest) {
  if (!manifest.ok() || (*manifest)->size_bytes() > kLargestPlannedBytes) return;
  RequireServable(**manifest, PlanFor(**manifest, {.everything = true}));
}

void ReadClientsLayout(const std::string& bytes) {
  const absl::StatusOr<LayoutRef> layout = Layout::Parse(Document(bytes));
  if (!layout.ok()) return;
  const ManifestRef manifest = UsualManifest();
  RequireServable(*manifest, PlanFor(*manifest, **layout));

  const PartLayoutRef part = PartLayout::Generalise(**layout, 0, kRanks);
  for (size_t i = 0; i < part->shards.size(); ++i) {
    const Box& box = (*layout)->shards.at(i).box;
    RDMAD_CHECK(box.Elements() == 0 || part->shards[i].BoxFor(0) == box);
  }
  PlanEverything(Manifest::Build({part, part}));
}

std::vector<std::string> LayoutSeeds() { return {LayoutOf(Trainer()), LayoutOf(Reader())}; }

void ReadPeersLayout(const std::string& bytes) {
  const absl::StatusOr<PartLayoutRef> part = PartLayout::Parse(std::make_shared<Document>(bytes));
  if (!part.ok()) return;
  PlanEverything(Manifest::Build({*part, *part}));
  PlanEverything(Manifest::Build({TrainersPart(), *part}));
}

std::vector<std::string> PartLayoutSeeds() { return {TrainersPart()->document->bytes}; }

void ReadPieceList(const std::string& bytes) {
  const ManifestRef manifest = UsualManifest();
  const std::vector<Piece> stock = ReadPieceLists(*manifest, {std::make_shared<Document>(bytes)});
  RequireServable(*manifest, Replan(*manifest, *UsualPlan(), {true, true}, stock));
}

std::vector<std::string> PieceListSeeds() {
  const PlanRef plan = *PlanFor(*UsualManifest(), {.everything = true});
  std::vector<const Piece*> pieces;
  pieces.reserve(plan->pieces.size());
  for (const Piece& piece : plan->pieces) pieces.push_back(&piece);
  return {WritePieceList(pieces)->bytes};
}

// A plan that is accepted must stay within its sources and its shards.
void Install(const std::string& bytes) {
  v1::InstallPlan plan;
  if (!plan.ParseFromString(bytes)) return;
  std::vector<std::vector<std::byte>> memory(kRanks, std::vector<std::byte>(8 * kKiB));
  const RankWeights into = Reader();
  const auto copies =
      pull::PrepareInstall(plan, {{memory[0]}, {memory[1]}}, *tensors::CheckShards(into.shards()));
  ThreadPool no_threads("", 0);
  if (copies.ok()) RDMAD_CHECK(copies->Run(no_threads).ok());
}

std::vector<std::string> InstallSeeds() { return {UsualPlan()->install->bytes}; }

constexpr auto kDocumentTargets = std::to_array<FuzzTarget>({
    {"layout", ReadClientsLayout, LayoutSeeds},
    {"part_layout", ReadPeersLayout, PartLayoutSeeds},
    {"piece_list", ReadPieceList, PieceListSeeds},
    {"install_plan", Install, InstallSeeds},
});

}  // namespace

std::span<const FuzzTarget> DocumentTargets() { return kDocumentTargets; }

}  // namespace rdmad::test
