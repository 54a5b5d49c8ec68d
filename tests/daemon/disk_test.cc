#include <gmock/gmock.h>

#include <numeric>
#include <set>

#include "absl/strings/str_cat.h"
#include "daemon/archive/retention.h"
#include "daemon/archive/shard_reader.h"
#include "kernels/checksum.h"
#include "kernels/copy.h"
#include "tests/support/daemon_names.h"
#include "tests/support/matchers.h"
#include "tests/support/random_boxes.h"
#include "transports/finding.h"

namespace rdmad::disk {
namespace {

using test::Code;
using test::Fails;
using test::Must;
using test::Succeeds;
using testing::ElementsAre;

// A read must succeed though every block that it does not need is damaged, and fail if any that it
// needs is.
TEST(ReadBox, ReadsAndChecksExactlyTheBlocksThatItNeeds) {  // CHECKED
  const Path path = absl::StrCat(testing::TempDir(), "rdmad-shard-", getpid());
  for (int seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    test::Dice dice(seed);
    const int64_t columns = dice.OneIn(2) ? dice.Between(1, 900) : dice.Between(30'000, 150'000);
    const Box held = {{5, 0, 7},
                      {dice.Between(1, 3), dice.Between(1, 1 + (300'000 / columns)), columns}};
    Box wanted = held;
    for (size_t d = 0; d < held.dimensions(); ++d) {
      if (dice.OneIn(3)) continue;
      wanted.extent[d] = dice.Between(1, held.extent[d]);
      wanted.offset[d] += dice.Between(0, held.extent[d] - wanted.extent[d]);
    }

    // Each element holds its own index.
    std::vector<uint32_t> elements(held.Elements());
    std::iota(elements.begin(), elements.end(), 0);
    const std::span<std::byte> bytes = std::as_writable_bytes(std::span(elements));
    std::vector<uint32_t> expected(wanted.Elements());
    RunCopy(Must(PlanCopy(DType::kU32, wanted, {bytes.data(), held},
                          {reinterpret_cast<std::byte*>(expected.data()), wanted})));
    std::vector<bool> needed(CeilDiv(bytes.size(), kBlockBytes));
    for (const uint32_t index : expected) needed[index * sizeof(index) / kBlockBytes] = true;
    std::vector<uint64_t> checksums;
    for (uint64_t at = 0; at < bytes.size(); at += kBlockBytes) {
      const uint64_t checksum =
          Checksum(bytes.subspan(at, std::min(kBlockBytes, bytes.size() - at)));
      checksums.push_back(needed[at / kBlockBytes] ? checksum : ~checksum);
    }

    File written = Must(File::Create(path));
    ASSERT_TRUE(Succeeds(written.Append(bytes.first(3))));
    ASSERT_TRUE(Succeeds(written.Append(bytes)));
    const File file = Must(File::Open(path));
    std::vector<uint32_t> got(expected.size());
    const auto read = [&] {
      return ReadBox({&file, 3, DType::kU32, held, checksums}, wanted,
                     reinterpret_cast<std::byte*>(got.data()));
    };
    ASSERT_TRUE(Succeeds(read()));
    ASSERT_TRUE(got == expected);
    checksums[expected[dice.Between(0, wanted.Elements() - 1)] * sizeof(uint32_t) / kBlockBytes] ^=
        1U;
    ASSERT_TRUE(Fails(read(), Code::kDataLoss, {path.string(), "checksum"}));
  }
  std::filesystem::remove(path);
}

TEST(Escape, GivesEachNameOneVisibleFileNameOfItsOwn) {
  std::set<std::string> seen;
  for (const std::string& name :
       std::vector<std::string>{"policy", "org/policy", "org%2Fpolicy", ".probes", "..a", "a b",
                                "é", std::string(255, '%'), std::string(254, '%') + "/"}) {
    const std::string escaped = Escape(name);
    EXPECT_THAT(escaped, testing::MatchesRegex("[^./][^/]{0,254}"));
    EXPECT_TRUE(seen.insert(escaped).second) << escaped;
  }
  EXPECT_EQ(Escape("Qwen3-0.6B_sft"), "Qwen3-0.6B_sft");
}

class RetentionTest : public testing::Test {
 protected:
  // Its folder is named by its run and number. Its ID and sequence are its place among those added.
  Entry& Add(const std::string& run, uint64_t number, bool persistent = true) {
    wire::StoredVersion stored;
    stored.set_persistent(persistent);
    wire::Version& version = *stored.mutable_version();
    version.set_run(run);
    version.set_number(number);
    version.set_keep(2);
    version.set_sequence(entries.size() + 1);
    version.add_parts()->set_id(version.sequence());
    version.add_holders()->set_incarnation(1);
    return entries.emplace_back(
        Entry{absl::StrCat(run, number), true, number, IdOf(version), false, stored});
  }

  Entry& AddIncoming(uint64_t number) {
    return entries.emplace_back(
        Entry{absl::StrCat("incoming", number), false, number, VersionId{100 + number}});
  }

  void List(const Entry& entry) {
    record.add_versions()->add_parts()->set_id(static_cast<uint64_t>(entry.id));
    record.set_highest(entry.number);
  }

  std::vector<Path> Doomed(const Sweep& sweep = {}) { return ListDoomed(entries, record, sweep); }

  std::vector<Entry> entries;
  wire::Model record;
};

TEST_F(RetentionTest, APersistentVersionStaysUntilEnoughNewerOnesAreDurable) {
  const VersionId first = Add("a", 1).id;
  Add("a", 2);
  List(AddIncoming(3));
  List(AddIncoming(4));
  RemoveVersion(record, entries[2].id);
  EXPECT_THAT(Doomed(), ElementsAre("incoming3"));
  entries.erase(entries.begin() + 2);
  Add("a", 5, /*persistent=*/false);
  EXPECT_THAT(Doomed(), ElementsAre("a5"));
  Add("a", 6);
  EXPECT_THAT(Doomed(), ElementsAre("a1", "a5"));
  EXPECT_THAT(Doomed({.busy = {first}}), ElementsAre("a5"));
}

TEST_F(RetentionTest, ANewRunRetiresTheOldEvenUnderTheSameLabel) {
  Add("a", 1);
  Add("b", 50);
  Add("b", 2);
  std::ranges::reverse(entries);  // The order of commits counts, and not that of writing.
  EXPECT_THAT(Doomed(), ElementsAre("b50", "a1"));
  Restore(entries, record);
  EXPECT_THAT(record.runs(), ElementsAre("b"));
  EXPECT_EQ(record.highest(), 2);
}

TEST_F(RetentionTest, WhatOnlyServedARouteGoesWithItsRecordAndIsNeverRestored) {
  const VersionId first = Add("a", 1, /*persistent=*/false).id;
  List(Add("a", 2, /*persistent=*/false));
  EXPECT_THAT(Doomed({.busy = {first}}), ElementsAre());
  EXPECT_THAT(Doomed(), ElementsAre("a1"));
  wire::Model fresh;
  Restore(entries, fresh);
  EXPECT_EQ(fresh.runs_size() + fresh.versions_size(), 0);
}

TEST_F(RetentionTest, AnotherNodesWriteIsLeftAloneUnlessItMustHaveEnded) {
  AddIncoming(1);
  AddIncoming(2).stale = true;
  const VersionId ours = AddIncoming(3).id;
  List(Add("a", 4));
  AddIncoming(5);
  EXPECT_THAT(Doomed({.finished = {ours}}), ElementsAre("incoming2", "incoming3", "incoming5"));
}

TEST_F(RetentionTest, RemovingTheModelTakesAllButALaterReleases) {
  Add("a", 1).record = Diagnose(Problem::kStoreTooNew, absl::UnavailableError(""));
  Add("a", 2).record = Damaged("", "");
  EXPECT_THAT(Doomed(), ElementsAre());
  const VersionId in_use = Add("a", 3).id;
  Reset(record, /*now_micros=*/3);
  EXPECT_THAT(Doomed({.busy = {in_use}}), ElementsAre("a2", "a3"));
  Add("a", 4);
  Restore(entries, record);
  EXPECT_THAT(record.versions(), ElementsAre(testing::Property(&wire::Version::number, 4)));
}

class DurabilityTest : public testing::Test {
 protected:
  DurabilityTest() {
    life.set_id(1);
    EXPECT_TRUE(Succeeds(BeginLife(record, life, {})));
  }

  wire::Version CommitNext() {
    const wire::Attempt attempt = NextAttempt(record, life, std::nullopt);
    wire::Version version;
    version.set_number(attempt.version());
    version.set_life(life.id());
    version.set_keep(1);
    version.add_parts()->set_id(attempt.version());
    version.add_holders()->set_incarnation(1);
    Commit(record, attempt, version, /*persistent=*/true);
    return *record.versions().rbegin();
  }

  std::vector<std::string> Listed() const {
    std::vector<std::string> listed;
    for (const wire::Version& version : record.versions()) {
      listed.push_back(
          absl::StrCat(version.number(), IsOnlyInStore(version) ? " in the store" : ""));
    }
    return listed;
  }

  wire::Life life;
  wire::Model record;
};

TEST_F(DurabilityTest, TheNewestDurableVersionIsListedHoweverFarTheDiskLags) {
  const std::vector versions = {CommitNext(), CommitNext(), CommitNext()};
  EXPECT_THAT(Listed(), ElementsAre("3"));
  MarkDurable(record, versions[0]);
  EXPECT_THAT(Listed(), ElementsAre("1 in the store", "3"));
  MarkDurable(record, versions[1]);
  MarkDurable(record, versions[0]);  // From a slower node.
  EXPECT_THAT(Listed(), ElementsAre("2 in the store", "3"));
  MarkDurable(record, versions[2]);
  EXPECT_THAT(Listed(), ElementsAre("3"));
  CommitNext();
  EXPECT_THAT(Listed(), ElementsAre("3 in the store", "4"));
}

TEST_F(DurabilityTest, WhatWasRemovedIsNotListedAgain) {
  const wire::Version first = CommitNext();
  RemoveVersion(record, IdOf(first));
  MarkDurable(record, first);
  const wire::Version second = CommitNext();
  Reset(record, /*now_micros=*/0);
  MarkDurable(record, second);
  EXPECT_THAT(Listed(), ElementsAre());
}

TEST_F(RetentionTest, ACatalogThatKnowsTheModelIsNotOverruled) {
  Add("a", 1);
  record.add_runs("a");
  Restore(entries, record);
  EXPECT_EQ(record.versions_size(), 0);
}

}  // namespace
}  // namespace rdmad::disk
