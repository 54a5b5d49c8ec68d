// From any shards to any others: the manifest, the plan, the holder's packing and the client's
// install together, against slicing the whole tensor one bit at a time.

#include "daemon/plan/plan.h"
#include "daemon/plan/packing.h"

#include <list>

#include "absl/strings/str_cat.h"
#include "client/pull/install.h"
#include "tests/daemon/layouts.h"
#include "tests/support/daemon_names.h"
#include "tests/support/matchers.h"
#include "tests/support/random_boxes.h"

namespace rdmad::test {
namespace {

using Bytes = std::vector<std::byte>;

class Resharding {
 public:
  Resharding(uint64_t seed, int world_size)
      : dice(seed), ranks_(world_size), segments_(world_size) {}

  const Bytes& AddTensor(const TensorSpec& tensor) {
    return values_[tensor.name] = dice.Bytes(ByteCount(tensor.dtype, Box::Whole(tensor.shape)));
  }

  void AddAlias(const std::string& name, const std::string& target) {
    ranks_[AnyRank()].aliases[name] = target;
    values_[name] = values_.at(target);
  }

  void Give(int rank, const TensorSpec& tensor, const Box& box) {
    ranks_[rank].shards.push_back({tensor, box});
    const Bytes slice = NaiveSlice(tensor.dtype, tensor.shape, values_.at(tensor.name), box);
    segments_[rank].resize(RoundUp(segments_[rank].size(), 16));
    segments_[rank].insert(segments_[rank].end(), slice.begin(), slice.end());
  }

  // Cuts `box` again and again, anywhere, and hands the bits to random ranks, some more than once.
  void Scatter(const TensorSpec& tensor, const Box& box, int depth) {
    if (depth == 0 || box.dimensions() == 0) {
      do Give(AnyRank(), tensor, box);
      while (dice.OneIn(4));
      return;
    }
    const auto d = static_cast<size_t>(dice.Between(0, std::ssize(box.extent) - 1));
    const int64_t granule = Dice::Granule(tensor.dtype, tensor.shape, d);
    Box lower = box;
    Box upper = box;
    lower.extent[d] = dice.Between(0, box.extent[d] / granule) * granule;
    upper.offset[d] += lower.extent[d];
    upper.extent[d] -= lower.extent[d];
    for (const Box& half : {lower, upper}) Scatter(tensor, half, depth - 1);
  }

  void Want(const TensorSpec& tensor, const Box& box) { wants_.shards.push_back({tensor, box}); }

  // Returns the plan, having checked what it installs.
  PlanRef Run(const std::vector<Reach>& reach) {
    const ManifestRef manifest = Must(BuildManifest(ranks_));
    Arrangements local = arrangements_;
    std::erase_if(local, [&](const auto& entry) { return reach[entry.first] != Reach::kLocal; });
    const PlanRef plan = Must(BuildPlan(*manifest, wants_, reach, {}, local));
    std::vector<pull::Source> sources;
    for (const int rank : plan->local_ranks) sources.push_back({segments_[rank]});
    std::list<Bytes> fetched;
    for (const Piece& piece : plan->pieces)
      sources.push_back({fetched.emplace_back(Fetch(*manifest, piece))});

    std::list<Bytes> memory;
    std::vector<tensors::LocalShard> shards;
    shards.reserve(wants_.shards.size());
    for (const auto& [tensor, box, per_rank] : wants_.shards) {
      shards.push_back({tensor.name, tensor.dtype,
                        memory.emplace_back(ByteCount(tensor.dtype, box)).data(), tensor.shape,
                        box});
    }
    v1::InstallPlan install;
    EXPECT_TRUE(install.ParseFromString(plan->install->bytes));
    for (const v1::InstallPlan::Copy& copy : install.copies()) repeats += copy.repeats();
    const tensors::Copies copies = Must(pull::PrepareInstall(install, sources, shards));
    for (const CopyOp& op : copies.on_host()) RunCopy(op);

    auto got = memory.begin();
    for (const auto& [tensor, box, per_rank] : wants_.shards) {
      EXPECT_TRUE(*got++ == NaiveSlice(tensor.dtype, tensor.shape, values_.at(tensor.name), box))
          << tensor.DescribeType() << " at " << box.ToString();
    }
    return plan;
  }

  // Lays the ranks out for what has been wanted so far, as their clients would, and forgets that.
  int Arrange() {
    const ManifestRef manifest = Must(BuildManifest(ranks_));
    const PlanRef plan =
        Must(BuildPlan(*manifest, wants_, std::vector(ranks_.size(), Reach::kRemote)));
    wants_ = {};
    std::map<int, std::vector<PieceList>> by_rank;
    for (const Piece& piece : plan->pieces)
      by_rank[piece.rank].push_back(std::make_shared<std::vector<Piece>>(1, piece));
    for (const auto& [rank, lists] : by_rank) {
      const auto part = std::make_shared<PartIndex>(manifest->layout(rank), rank);
      const ArrangementRef arrangement = Arrangement::Make(part, lists);
      if (arrangement == nullptr) continue;
      Bytes arranged(arrangement->size_bytes());
      for (const auto& [piece, offset] : arrangement->blocks()) {
        EXPECT_TRUE(Succeeds(
            PackPiece(*part, nullptr, piece->cuts, segments_[rank].data(), &arranged[offset])));
      }
      segments_[rank] = std::move(arranged);
      arrangements_[rank] = arrangement;
    }
    return static_cast<int>(arrangements_.size());
  }

  int AnyRank() { return static_cast<int>(dice.Between(0, std::ssize(ranks_) - 1)); }

  Dice dice;
  int packed_pieces = 0;
  uint64_t repeats = 0;

 private:
  Bytes Fetch(const Manifest& manifest, const Piece& piece) {
    const PartIndex part(manifest.layout(piece.rank), piece.rank);
    Bytes& segment = segments_[piece.rank];
    const Arrangement* arrangement =
        arrangements_.contains(piece.rank) ? arrangements_.at(piece.rank).get() : nullptr;
    EXPECT_EQ(arrangement != nullptr ? arrangement->size_bytes() : part.size_bytes, segment.size());
    const PieceLocation location = Must(LocatePiece(part, piece.cuts));
    Piece singly = {.rank = piece.rank};
    for (const Cut& cut : piece.cuts) singly.cuts.push_back(cut);
    EXPECT_EQ(IdOf(singly), piece.id);
    EXPECT_EQ(location.size_bytes, piece.size_bytes);
    Bytes packed(location.size_bytes, std::byte{0xAA});
    EXPECT_TRUE(Succeeds(PackPiece(part, arrangement, piece.cuts, segment.data(), packed.data())));
    if (!location.offset_bytes || arrangement != nullptr) {
      ++packed_pieces;
      return packed;
    }
    const auto in_place = std::span(segment).subspan(*location.offset_bytes, location.size_bytes);
    return {in_place.begin(), in_place.end()};
  }

  std::vector<Layout> ranks_;
  std::vector<Bytes> segments_;
  std::map<std::string, Bytes> values_;
  Layout wants_;
  Arrangements arrangements_;
};

uint64_t PieceBytes(const Plan& plan) {
  uint64_t total = 0;
  for (const Piece& piece : plan.pieces) total += piece.size_bytes;
  return total;
}

TEST(PlanTest, APartThatIsArrangedForSomeBoxesGivesAnyOthers) {
  int arranged = 0;
  for (uint64_t seed = 0; seed < 1000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Resharding job(seed, 3);
    std::vector<TensorSpec> tensors;
    for (int i = 0; i < 3; ++i) {
      const DType dtype = job.dice.AnyDType();
      const TensorSpec& tensor =
          tensors.emplace_back(TensorSpec{absl::StrCat("t", i), dtype, job.dice.Shape(dtype)});
      job.AddTensor(tensor);
      job.Scatter(tensor, Box::Whole(tensor.shape), 2);
    }
    const auto want_some = [&] {
      for (const TensorSpec& tensor : tensors) {
        for (int i = 0; i < 2; ++i)
          job.Want(tensor, job.dice.BoxIn(tensor.dtype, Box::Whole(tensor.shape)));
      }
    };
    want_some();
    arranged += job.Arrange();
    want_some();
    job.Run({Reach::kLocal, Reach::kRemote, seed % 2 == 0 ? Reach::kLocal : Reach::kRemote});
  }
  EXPECT_GT(arranged, 1000);
}

TEST(PlanTest, AnyBoxesBecomeAnyOthers) {
  int packed = 0;
  int in_place = 0;
  for (uint64_t seed = 0; seed < 2000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const int world_size = 1 + static_cast<int>(seed % 6);
    Resharding job(seed, world_size);
    Dice& dice = job.dice;
    for (int64_t i = dice.Between(1, 4); i > 0; --i) {
      TensorSpec tensor = {absl::StrCat("t", i), dice.AnyDType()};
      tensor.shape = dice.Shape(tensor.dtype);
      job.AddTensor(tensor);
      job.Scatter(tensor, Box::Whole(tensor.shape), static_cast<int>(dice.Between(0, 3)));
      job.AddAlias(tensor.name + ".tied", tensor.name);
      for (int64_t wants = dice.Between(0, 3); wants > 0; --wants) {
        job.Want({tensor.name + (dice.OneIn(3) ? ".tied" : ""), tensor.dtype, tensor.shape},
                 dice.BoxIn(tensor.dtype, Box::Whole(tensor.shape)));
      }
    }
    std::vector<Reach> reach(world_size);
    for (Reach& rank : reach) rank = dice.OneIn(3) ? Reach::kLocal : Reach::kRemote;
    in_place += static_cast<int>(job.Run(reach)->pieces.size()) - job.packed_pieces;
    packed += job.packed_pieces;
  }
  EXPECT_GT(packed, 500);
  EXPECT_GT(in_place, 500);
}

TEST(PlanTest, TensorsThatAreCutAlikeArePlannedTogether) {
  std::map<bool, uint64_t> repeats_by_locality;
  for (uint64_t seed = 0; seed < 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const int replicas = 1 + static_cast<int>(seed % 3);
    const int chunks = 1 + static_cast<int>(seed / 3 % 4);
    Resharding job(seed, chunks * replicas);
    Dice& dice = job.dice;
    std::vector<Layout::Shard> kinds;
    for (int i = 0; i < 4; ++i) {
      const Dims shape = {5 + (i / 2), 7};
      kinds.push_back({{"", DType::kBF16, shape}, dice.BoxIn(DType::kBF16, Box::Whole(shape))});
    }
    std::vector<Layout::Shard> wants;
    for (int i = 0; i < 30; ++i) {
      auto [tensor, box, per_rank] = kinds[dice.Between(0, 3)];
      tensor.name = absl::StrCat("t", i);
      job.AddTensor(tensor);
      for (int rank = 0; rank < chunks * replicas; ++rank) {
        const Interval rows = Chunk(tensor.shape[0], chunks, rank % chunks);
        job.Give(rank, tensor, {{rows.offset, 0}, {rows.extent, 7}});
      }
      for (int64_t times = dice.Between(0, 2); times > 0; --times) {
        wants.insert(wants.begin() + dice.Between(0, std::ssize(wants)), {tensor, box});
      }
    }
    for (const Layout::Shard& want : wants) job.Want(want.tensor, want.box);
    const bool local = dice.OneIn(3);
    job.Run(std::vector(chunks * replicas, local ? Reach::kLocal : Reach::kRemote));
    repeats_by_locality[local] += job.repeats;
  }
  EXPECT_GT(repeats_by_locality[false], 1000);
  EXPECT_GT(repeats_by_locality[true], 500);
}

TEST(PlanTest, RowsBecomeColumnsInOneCopyForEachPiece) {
  constexpr int kTensors = 5000;
  Resharding job(1, 4);
  for (int i = 0; i < kTensors; ++i) {
    const TensorSpec tensor = {absl::StrCat(i), DType::kU8, {8, 6}};
    job.AddTensor(tensor);
    for (int rank = 0; rank < 4; ++rank) job.Give(rank, tensor, {{2 * rank, 0}, {2, 6}});
    job.Want(tensor, {{0, 3}, {8, 3}});
  }
  const PlanRef plan = job.Run(std::vector(4, Reach::kRemote));
  EXPECT_EQ(plan->pieces.size(), 4 * CeilDiv(kTensors, kMaxCutsInPiece));
  EXPECT_EQ(plan->copies, plan->pieces.size());
}

TEST(PlanTest, LargeTensorsMakeManyPiecesAndOnlyStridedOnesArePacked) {
  const TensorSpec tensor = {"w", DType::kU8, {3, 1'600'001}};
  for (const bool strided : {false, true}) {
    Resharding job(1, 1);
    job.AddTensor(tensor);
    job.Give(0, tensor, Box::Whole(tensor.shape));
    const Box box = strided ? Box{{0, 5}, {3, 900'000}} : Box{{1, 0}, {2, 1'600'001}};
    job.Want(tensor, box);
    const PlanRef plan = job.Run({Reach::kRemote});
    EXPECT_EQ(plan->pieces.size(), 2);
    EXPECT_EQ(PieceBytes(*plan), box.Elements());
    EXPECT_EQ(job.packed_pieces, strided ? 1 : 0);  // The last row alone is contiguous again.
  }
}

TEST(PlanTest, SplitsTileTheirBoxWithinTheLimit) {
  for (uint64_t seed = 0; seed < 3000; ++seed) {
    Dice dice(seed);
    const DType dtype = dice.AnyDType();
    const Box box = Box::Whole(dice.Shape(dtype));
    if (box.Elements() == 0) continue;
    const auto limit = static_cast<uint64_t>(dice.Between(8, 100));
    uint64_t next = 0;
    for (const Box& part : SplitBox(dtype, box, limit)) {
      ASSERT_LE(ByteCount(dtype, part), limit) << "seed " << seed;
      ASSERT_EQ(ContiguousByteOffset(dtype, box, part), next) << "seed " << seed;
      next += ByteCount(dtype, part);
    }
    ASSERT_EQ(next, ByteCount(dtype, box)) << "seed " << seed;
  }
}

TEST(PlanTest, SmallTensorsSharePiecesAndTiedOnesMoveOnce) {
  Resharding job(1, 2);
  for (int i = 0; i < 3000; ++i) {
    const TensorSpec tensor = {absl::StrCat(i), DType::kF32, {4}};
    job.AddTensor(tensor);
    for (const int rank : {0, 1}) job.Give(rank, tensor, Box::Whole({4}));
    job.AddAlias(tensor.name + ".tied", tensor.name);
    for (const char* suffix : {"", ".tied"})
      job.Want({tensor.name + suffix, DType::kF32, {4}}, Box::Whole({4}));
  }
  const PlanRef plan = job.Run({Reach::kGone, Reach::kRemote});
  EXPECT_EQ(plan->pieces.size(), CeilDiv(3000, kMaxCutsInPiece));
  EXPECT_EQ(PieceBytes(*plan), 3000 * 16);
  EXPECT_EQ(job.packed_pieces, 0);
  for (const Piece& piece : plan->pieces) EXPECT_EQ(piece.rank, 1);
  EXPECT_TRUE(job.Run({Reach::kRemote, Reach::kLocal})->pieces.empty());
}

TEST(PlanTest, AHolderChecksEveryShardOfASeries) {  // ALONE
  const Layout layout = {.shards = {{{"a", DType::kU8, {8}}, Box::Whole({8})},
                                    {{"b", DType::kU8, {8}}, Box::Whole({8})},
                                    {{"short", DType::kU8, {4}}, Box::Whole({4})}}};
  const PartIndex part(PartLayout::Generalise(layout, 0, 1), 0);
  const auto locate = [&](const std::vector<uint32_t>& shards) {
    Cuts cuts;
    cuts.Add({Box::Whole({8}), shards});
    return LocatePiece(part, cuts);
  };
  EXPECT_EQ(Must(locate({0, 1})).offset_bytes, 0);
  EXPECT_EQ(Must(locate({1, 0})).offset_bytes, std::nullopt);
  EXPECT_TRUE(Fails(locate({0, 1, 2}), Code::kInvalidArgument, {"'short'"}));
  EXPECT_TRUE(Fails(locate({0, 3}), Code::kInvalidArgument, {"no shard"}));
}

TEST(PlanTest, AHolderRefusesCutsOutsideItsShards) {  // ALONE
  const Layout layout = {.shards = {{{"w", DType::kU8, {4, 4 * kMiB}}, {{2, 0}, {2, 4 * kMiB}}}}};
  const PartIndex part(PartLayout::Generalise(layout, 1, 2), 1);
  const auto locate = [&](const std::vector<Cut>& cuts) { return LocatePiece(part, cuts); };
  EXPECT_TRUE(Succeeds(locate({{0, {{2, 0}, {1, 1}}}})));
  for (const Cut& cut : std::vector<Cut>{{1, {{2, 0}, {1, 1}}},
                                         {0, {{1, 0}, {1, 1}}},
                                         {0, {{2, INT64_MAX}, {1, 2}}},
                                         {0, {{2}, {1}}},
                                         {0, {{2, 0}, {0, 1}}},
                                         {0, {{2, 0}, {1, 3 * kMiB}}}}) {
    EXPECT_TRUE(Fails(locate({cut}), Code::kInvalidArgument));
  }
  EXPECT_TRUE(Fails(locate({}), Code::kInvalidArgument));
}

TEST(PlanTest, ALargeReplicatedTensorComesFromAllItsRemoteReplicasAlike) {
  constexpr int kRanks = 3;
  const TensorSpec tensor = {"embedding", DType::kU8, {96, kMiB}};
  Resharding job(0, kRanks);
  job.AddTensor(tensor);
  for (int rank = 0; rank < kRanks; ++rank) job.Give(rank, tensor, Box::Whole(tensor.shape));
  job.Want(tensor, Box::Whole(tensor.shape));

  std::vector<uint64_t> bytes_by_rank(kRanks);
  const PlanRef plan = job.Run(std::vector(kRanks, Reach::kRemote));
  for (const Piece& piece : plan->pieces) bytes_by_rank[piece.rank] += piece.size_bytes;
  EXPECT_EQ(bytes_by_rank, std::vector(kRanks, 32 * kMiB));
}

}  // namespace
}  // namespace rdmad::test
