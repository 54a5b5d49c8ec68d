#include "client/pull/views.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <functional>
#include <optional>
#include <utility>

#include "client/pull/install.h"

namespace rdmad::pull {
namespace {

// A cache line, which also satisfies every dtype.
constexpr uint64_t kAlignmentBytes = 64;

// A shorter run is faster to copy than to map.
constexpr uint64_t kMinMappedBytes = 64 * kKiB;

// Linux allows a process about 65,000 mappings, and each mapped run can add two.
constexpr size_t kMaxMappedRuns = 8192;

uint64_t PageBytes() { return static_cast<uint64_t>(sysconf(_SC_PAGESIZE)); }

uint64_t PhaseOf(const std::byte* address) {
  return reinterpret_cast<uintptr_t>(address) % PageBytes();
}

// Returns each shard's phase: the offset within a page at which its view must start, so that its
// longest run is aligned with its source and can be mapped.
std::vector<std::optional<uint64_t>> ChoosePhases(const v1::InstallPlan& plan,
                                                  const StagedMemory& memory,
                                                  const std::vector<tensors::LocalShard>& shards) {
  std::vector<std::optional<uint64_t>> phases(shards.size());
  std::vector<uint64_t> longest(shards.size(), kMinMappedBytes - 1);
  for (const v1::InstallPlan::Copy& copy : plan.copies()) {
    if (copy.source() >= memory.sources.size()) continue;
    const Box box = ReadBox(copy.box());
    const Box stored = ReadBox(copy.stored());
    for (const auto [target, offset] : ListRepeats(plan, copy)) {
      if (target >= shards.size()) continue;
      const tensors::LocalShard& shard = shards[target];
      // Skip a malformed copy. PrepareInstall reports it.
      if (!shard.box.Contains(box) || !stored.Contains(box)) continue;
      const std::optional<uint64_t> from = ContiguousByteOffset(shard.dtype, stored, box);
      const std::optional<uint64_t> to = ContiguousByteOffset(shard.dtype, shard.box, box);
      if (!from || !to || ByteCount(shard.dtype, box) <= longest[target]) continue;
      longest[target] = ByteCount(shard.dtype, box);
      phases[target] =
          (PhaseOf(memory.sources[copy.source()].bytes.data()) + offset + *from - *to) %
          PageBytes();
    }
  }
  return phases;
}

// Returns each shard's offset in the range, followed by the range's size. Aliases for the same box
// of a tensor share their memory.
std::vector<uint64_t> LayOut(const v1::InstallPlan& plan, const StagedMemory& memory,
                             const std::vector<tensors::LocalShard>& shards) {
  const std::vector<std::optional<uint64_t>> phases = ChoosePhases(plan, memory, shards);
  const std::vector<bool> missing = FindMissing(plan);
  std::map<std::pair<uint32_t, Box>, uint64_t> placed;
  std::vector<uint64_t> offsets(shards.size());
  uint64_t end = 0;
  for (int i = 0; std::cmp_less(i, shards.size()); ++i) {
    if (missing[i]) continue;
    const uint64_t start =
        phases[i] ? end + ((*phases[i] - end) % PageBytes()) : RoundUp(end, kAlignmentBytes);
    const auto [entry, is_new] = placed.try_emplace({plan.tensors(i), shards[i].box}, start);
    offsets[i] = entry->second;
    if (is_new) end = start + shards[i].size_bytes();
  }
  offsets.push_back(end);
  return offsets;
}

// Replaces long copies with mappings, up to kMaxMappedRuns of them.
class RunMapper {
 public:
  RunMapper(session::SegmentMapper& daemon, const StagedMemory& memory) : daemon_(daemon) {
    for (const auto& [id, mapping] : memory.segments) segments_[mapping->data()] = {id, mapping};
  }

  // Maps the runs that can be mapped, and returns the copies that remain.
  absl::StatusOr<std::vector<CopyOp>> MapLongRuns(std::vector<CopyOp> ops) {
    std::vector<CopyOp> left;
    for (const CopyOp& op : JoinRuns(std::move(ops))) {
      const uint64_t head = (PageBytes() - PhaseOf(op.target)) % PageBytes();
      const uint64_t body =
          (op.run_bytes - std::min(head, op.run_bytes)) / PageBytes() * PageBytes();
      if (!op.axes.empty() || body < kMinMappedBytes || PhaseOf(op.source) != PhaseOf(op.target) ||
          mapped_runs_ == kMaxMappedRuns || !SegmentAt(op.source).Open(daemon_)) {
        left.push_back(op);
        continue;
      }
      RDMAD_RETURN_IF_ERROR(Map(op.source + head, op.target + head, body));
      left.push_back({op.source, op.target, head});
      left.push_back(
          {op.source + head + body, op.target + head + body, op.run_bytes - head - body});
    }
    return left;
  }

 private:
  struct Segment {
    // Returns false if the daemon has died. The bytes are still mapped here, and can be copied.
    bool Open(session::SegmentMapper& daemon) {
      if (!file) file = daemon.Open(id, Access::kReadOnly);
      return file->ok();
    }

    uint64_t id = 0;
    session::MappingRef mapping;
    std::optional<absl::StatusOr<UniqueFd>> file;
  };

  Segment& SegmentAt(const std::byte* address) {
    return std::prev(segments_.upper_bound(address))->second;
  }

  std::vector<CopyOp> JoinRuns(std::vector<CopyOp> ops) {
    std::ranges::sort(ops, std::less(), &CopyOp::target);
    std::vector<CopyOp> joined;
    for (CopyOp& op : ops) {
      CopyOp* last = joined.empty() ? nullptr : &joined.back();
      if (op.TotalBytes() == 0) continue;
      if (last != nullptr && last->axes.empty() && op.axes.empty() &&
          last->target + last->run_bytes == op.target &&
          last->source + last->run_bytes == op.source &&
          &SegmentAt(last->source) == &SegmentAt(op.source)) {
        last->run_bytes += op.run_bytes;
      } else {
        joined.push_back(std::move(op));
      }
    }
    return joined;
  }

  absl::Status Map(const std::byte* source, std::byte* target, uint64_t size_bytes) {
    const Segment& segment = SegmentAt(source);
    ++mapped_runs_;
    if (mmap(target, size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE,
             (*segment.file)->get(), source - segment.mapping->data()) != MAP_FAILED) {
      return absl::OkStatus();
    }
    return WithAdvice(ErrnoError(errno, "mapping staged tensors"),
                      "Let go of older ones, or raise vm.max_map_count");
  }

  session::SegmentMapper& daemon_;
  std::map<const std::byte*, Segment> segments_;  // By address.
  size_t mapped_runs_ = 0;
};

}  // namespace

absl::StatusOr<std::shared_ptr<const Views>> Views::Make(std::shared_ptr<const session::Loan> loan,
                                                         const v1::InstallPlan& plan,
                                                         const StagedMemory& memory,
                                                         std::vector<tensors::LocalShard> shards) {
  session::Connection& connection = *loan->connection();
  const std::vector<uint64_t> offsets = LayOut(plan, memory, shards);
  const uint64_t size = RoundUp(offsets.back() + 1, PageBytes());
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return ErrnoError(errno, "reserving addresses for staged tensors");
  auto views = process::MakeSharedForThisProcess<Views>(
      std::move(loan), std::span(static_cast<std::byte*>(start), size));
  for (size_t i = 0; i < shards.size(); ++i) {
    shards[i].MoveTo(views->places_.emplace_back(views->range_.data() + offsets[i]));
  }

  RDMAD_ASSIGN_OR_RETURN(const tensors::Copies copies,
                         PrepareInstall(plan, memory.sources, shards));
  RDMAD_ASSIGN_OR_RETURN(const auto ops,
                         RunMapper(connection.mapper(), memory).MapLongRuns(copies.on_host()));
  RunCopies(ops, connection.copy_threads());
  // A forked child would hold no loan, so the daemon could reuse these pages under it.
  if (madvise(start, size, MADV_DONTFORK) != 0) return ErrnoError(errno, "madvise");
  return views;
}

Views::~Views() { munmap(range_.data(), range_.size()); }

}  // namespace rdmad::pull
