#include "transports/region_cache.h"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/page_tables.h"
#include "common/status.h"

namespace rdmad {
namespace {

// A chunk is overdue once `idle >= min(2 * longest gap between its uses, kLongestTurn)`. The cap
// keeps one long pause from protecting a chunk for ever.
constexpr absl::Duration kLongestTurn = absl::Minutes(30);

// After the NIC refuses a registration, the limit becomes 7/8 of the pages then registered, which
// leaves room for other programs such as NCCL. Their needs change, so the limit is forgotten after
// kRefusalMemory.
constexpr uint64_t kGivenBackDivisor = 8;
constexpr absl::Duration kRefusalMemory = absl::Minutes(10);

// Returns how many entries the range takes in a NIC's page table: one for each page. Huge pages
// count as such only if the whole region has them.
uint64_t CountPages(const Slice& range, bool is_evictable) {
  if (range.segment->gpu() != nullptr) return CeilDiv(range.size_bytes, kGpuPageBytes);
  const bool is_huge = is_evictable && TakeHugePages(range.bytes());
  return CeilDiv(range.size_bytes, is_huge ? kHugePageBytes : kPageBytes);
}

}  // namespace

absl::Status RegistrationError(int error_number, const char* call) {
  // eRDMA returns EIO when its table is full. The kernel returns EPERM if no memory may be locked.
  constexpr auto kOutOfRoom = std::to_array({ENOMEM, EAGAIN, ENOSPC, EIO, EPERM});
  const absl::Status error = ErrnoError(error_number, call);
  return std::ranges::count(kOutOfRoom, error_number) > 0 ? ResourceExhausted("%s", error.message())
                                                          : Unavailable("%s", error.message());
}

// The totals include registrations that are in progress.
struct RegionCache::Totals {
  std::atomic<uint64_t> regions = 0;
  std::atomic<uint64_t> pages = 0;
  std::atomic<uint64_t> host_bytes = 0;
};

struct RegionCache::Region {
  // First, so that it is destroyed last, after the NIC has released the region.
  std::shared_ptr<void> booking;
  std::shared_ptr<const void> mapping;
  MemoryRegion memory;
};

struct RegionCache::Chunk {
  void NoteUse(absl::Time now) {
    if (last_used) longest_gap = std::max(longest_gap, now - *last_used);
    last_used = now;
  }

  std::shared_ptr<const Region> region;  // In use, and not evictable, while other references exist.
  bool is_being_made = false;
  uint64_t pages = 0;  // Zero until the pages have been counted.
  std::optional<absl::Time> last_used;
  absl::Duration longest_gap;
};

// One segment's chunks. The segment owns the table.
struct RegionCache::Table {
  ~Table() {
    for (const Chunk& chunk : chunks) {
      if (chunk.region != nullptr && on_orphaned != nullptr) on_orphaned(chunk.region->mapping);
    }
  }

  // Returns the first chunk that `slice` touches, and one past the last.
  std::pair<size_t, size_t> Cover(const Slice& slice) const {
    if (slice.size_bytes == 0) return {};
    return {slice.offset_bytes / chunk_bytes,
            CeilDiv(slice.offset_bytes + slice.size_bytes, chunk_bytes)};
  }

  Slice RangeOf(const SegmentRef& segment, size_t index) const {
    const uint64_t start = index * chunk_bytes;
    return {segment, start, std::min(chunk_bytes, segment->size_bytes() - start)};
  }

  uint64_t chunk_bytes = 0;
  bool is_evictable = false;
  std::optional<GpuDirect> method;
  std::function<void(std::shared_ptr<const void>)> on_orphaned;
  std::vector<Chunk> chunks;
};

struct RegionCache::Held {
  SegmentRef segment;
  uint64_t chunk_bytes = 0;
  std::vector<std::shared_ptr<const Region>> regions;  // In order.
};

// A chunk to be registered.
struct RegionCache::Request {
  Slice range;
  std::optional<GpuDirect> method;
  uint64_t pages = 0;
  bool is_evictable = false;
  Need need = Need::kNow;
};

// References to drop after unlocking, because dropping them may deregister memory.
struct RegionCache::Evicted {
  std::shared_ptr<const Region> region;  // Null if there was none to evict.
  std::vector<std::shared_ptr<Table>> tables;
};

RegionCache::RegionCache(Spec spec) : spec_(std::move(spec)), totals_(std::make_shared<Totals>()) {}

// ---- Finding

Hold RegionCache::FindRegistered(const Slice& slice) {
  const auto table = slice.segment->FindRegistration<Table>(this);
  if (table == nullptr) return nullptr;
  auto held = std::make_shared<Held>(Held{slice.segment});
  const auto [first, end] = table->Cover(slice);
  const MutexLock lock(mutex_);
  for (Chunk& chunk : std::span(table->chunks).subspan(first, end - first)) {
    if (chunk.region == nullptr) return nullptr;
    chunk.NoteUse(spec_.now());
    held->regions.push_back(chunk.region);
  }
  return held;
}

std::optional<RegionCache::LocalKey> RegionCache::FindLocalKey(const Segment& segment,
                                                               uint64_t offset_bytes) const {
  const auto table = segment.FindRegistration<Table>(this);
  if (table == nullptr) return std::nullopt;
  const MutexLock lock(mutex_);
  const Region* region = table->chunks.at(offset_bytes / table->chunk_bytes).region.get();
  if (region == nullptr) return std::nullopt;
  return LocalKey{region->memory.local_key, region->memory.descriptor,
                  table->chunk_bytes - (offset_bytes % table->chunk_bytes)};
}

std::map<std::string, std::string> RegionCache::Usage() const {
  const MutexLock lock(mutex_);
  std::map<std::string, std::string> usage = {
      {"memory_regions", absl::StrCat(totals_->regions.load())},
      {"registered_bytes", absl::StrCat(totals_->host_bytes.load())},
      {"registered_pages", absl::StrCat(totals_->pages.load())},
      {"evicted_regions", absl::StrCat(evictions_)}};
  if (MostPages() != UINT64_MAX) usage["most_pages"] = absl::StrCat(MostPages());
  return usage;
}

std::optional<Finding> RegionCache::FindShortage() const {
  const MutexLock lock(mutex_);
  if (spec_.now() - shortage_at_ > kLongestTurn) return std::nullopt;
  Finding finding = Finding::Of(shortage_);
  if (finding.problem == Problem::kTooManyRegistrations) finding.problem = Problem::kNicFull;
  return finding;
}

// ---- Registering

absl::StatusOr<Hold> RegionCache::Register(const Slice& slice, std::optional<GpuDirect> method) {
  return Obtain(slice, method, Need::kNow);
}

absl::StatusOr<Grant> RegionCache::Expose(const Slice& slice) {
  RDMAD_ASSIGN_OR_RETURN(std::shared_ptr<Held> held, Obtain(slice, std::nullopt, Need::kNow));
  RemoteSlice remote;
  const uint64_t skipped = slice.offset_bytes % held->chunk_bytes;
  for (size_t i = 0; i < held->regions.size(); ++i) {
    const MemoryRegion& memory = held->regions[i]->memory;
    if (i == 0) {
      remote = {memory.remote_address + skipped, memory.remote_key};
    } else {
      remote.boundaries.push_back(
          {(i * held->chunk_bytes) - skipped, memory.remote_address, memory.remote_key});
    }
  }
  return Grant{std::move(remote), std::move(held)};
}

absl::StatusOr<std::shared_ptr<RegionCache::Held>> RegionCache::Obtain(
    const Slice& slice, std::optional<GpuDirect> method, Need need) {
  const std::shared_ptr<Table> table = TableOf(slice.segment, method);
  auto held = std::make_shared<Held>(Held{slice.segment, table->chunk_bytes});
  for (auto [index, end] = table->Cover(slice); index < end; ++index) {
    RDMAD_ASSIGN_OR_RETURN(held->regions.emplace_back(),
                           ObtainChunk(*table, index, table->RangeOf(slice.segment, index), need));
  }
  return held;
}

std::shared_ptr<RegionCache::Table> RegionCache::TableOf(const SegmentRef& segment,
                                                         std::optional<GpuDirect> method) {
  const auto make = [&]() -> absl::StatusOr<std::shared_ptr<Table>> {
    auto table = std::make_shared<Table>();
    table->is_evictable = segment->id() != Segment::kUnlisted && segment->gpu() == nullptr;
    table->chunk_bytes = table->is_evictable ? spec_.limits.chunk_bytes : spec_.limits.region_bytes;
    table->on_orphaned = spec_.on_orphaned;
    table->chunks.resize(1 +
                         ((std::max<uint64_t>(segment->size_bytes(), 1) - 1) / table->chunk_bytes));
    segment->AddPrecedent([cache = weak_from_this(), weak = std::weak_ptr(table)](
                              const SegmentRef& successor, Segment::Jobs& jobs) {
      const std::shared_ptr<Table> precedent = weak.lock();
      if (const auto open = cache.lock(); open && precedent)
        open->ListAhead(*precedent, successor, jobs);
    });
    if (table->is_evictable) {
      const MutexLock lock(mutex_);
      std::erase_if(evictable_, [](const auto& known) { return known.expired(); });
      evictable_.push_back(table);
    }
    return table;
  };
  std::shared_ptr<Table> table = segment->Register<Table>(shared_from_this(), make).value();
  const MutexLock lock(mutex_);
  if (method) table->method = method;
  return table;
}

absl::StatusOr<std::shared_ptr<const RegionCache::Region>> RegionCache::ObtainChunk(
    Table& table, size_t index, const Slice& range, Need need) {
  Chunk& chunk = table.chunks.at(index);
  MutexLock lock(mutex_);
  made_.Wait(mutex_, [&] { return !chunk.is_being_made; });
  if (need == Need::kNow) chunk.NoteUse(spec_.now());
  if (chunk.region != nullptr) return chunk.region;
  chunk.is_being_made = true;
  uint64_t pages = chunk.pages;
  const std::optional<GpuDirect> method = table.method;
  lock.Unlock();

  if (pages == 0) pages = CountPages(range, table.is_evictable);
  absl::StatusOr<std::shared_ptr<const Region>> made =
      Make({range, method, pages, table.is_evictable, need});

  lock.Lock();
  chunk.is_being_made = false;
  chunk.pages = pages;
  chunk.region = made.value_or(nullptr);
  if (!made.ok() && table.is_evictable && need == Need::kNow) {
    shortage_ = made.status();
    shortage_at_ = spec_.now();
  }
  made_.NotifyAll();
  return made;
}

// Registers a chunk. If the NIC refuses for lack of room, lowers the page limit and tries once
// more.
absl::StatusOr<std::shared_ptr<const RegionCache::Region>> RegionCache::Make(
    const Request& request) {
  const Slice& range = request.range;
  for (bool is_last_try = false;; is_last_try = true) {
    RDMAD_ASSIGN_OR_RETURN(std::shared_ptr<void> booking, Admit(request));
    absl::StatusOr<MemoryRegion> made = spec_.make(range, request.method);
    if (made.ok()) {
      return std::make_shared<const Region>(
          Region{std::move(booking), range.segment->KeepMapped(), *std::move(made)});
    }
    absl::Status error = Explain(made.status(), range);
    booking.reset();
    if (!absl::IsResourceExhausted(made.status()) || range.segment->gpu() != nullptr) return error;
    const MutexLock lock(mutex_);
    learnt_pages_ = std::min(MostPages(), totals_->pages - (totals_->pages / kGivenBackDivisor));
    learnt_until_ = spec_.now() + kRefusalMemory;
    refusal_ = error;
    if (is_last_try) return error;
  }
}

absl::StatusOr<std::shared_ptr<void>> RegionCache::Admit(const Request& request) {
  const Slice& range = request.range;
  MutexLock lock(mutex_);
  const auto fits = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !request.is_evictable || (totals_->pages + request.pages <= MostPages() &&
                                     totals_->regions < spec_.limits.regions);
  };
  while (totals_->pages > MostPages() || (!fits() && request.need == Need::kNow)) {
    Evicted evicted = EvictOne(/*only_overdue=*/totals_->pages <= MostPages());
    const bool found_one = evicted.region != nullptr;
    lock.Unlock();
    evicted = {};
    lock.Lock();
    if (!found_one) break;
  }
  if (!fits()) return DescribeShortage();

  const uint64_t host_bytes = range.segment->gpu() == nullptr ? range.size_bytes : 0;
  ++totals_->regions;
  totals_->pages += request.pages;
  totals_->host_bytes += host_bytes;
  return std::shared_ptr<void>(totals_.get(), [totals = totals_, pages = request.pages, host_bytes,
                                               pinned = spec_.ledger->Book(host_bytes)](void*) {
    --totals->regions;
    totals->pages -= pages;
    totals->host_bytes -= host_bytes;
  });
}

// Evicts the unused chunk that has been idle longest.
RegionCache::Evicted RegionCache::EvictOne(bool only_overdue) {
  const absl::Time now = spec_.now();
  Evicted evicted;
  Chunk* chosen = nullptr;
  absl::Duration longest_idle;
  for (const std::weak_ptr<Table>& known : evictable_) {
    const std::shared_ptr<Table>& table = evicted.tables.emplace_back(known.lock());
    if (table == nullptr) continue;
    for (Chunk& chunk : table->chunks) {
      if (chunk.region.use_count() != 1) continue;
      const absl::Duration idle = now - chunk.last_used.value_or(absl::InfinitePast());
      const bool is_overdue = idle >= std::min(2 * chunk.longest_gap, kLongestTurn);
      if (idle < longest_idle || (only_overdue && !is_overdue)) continue;
      chosen = &chunk;
      longest_idle = idle;
    }
  }
  if (chosen == nullptr) return evicted;
  ++evictions_;
  evicted.region = std::move(chosen->region);
  return evicted;
}

uint64_t RegionCache::MostPages() const {
  return spec_.now() < learnt_until_ ? learnt_pages_ : spec_.limits.pages;
}

absl::Status RegionCache::DescribeShortage() const {
  if (spec_.now() < learnt_until_) return refusal_;
  return Diagnose(
      Problem::kTooManyRegistrations,
      ResourceExhausted("%s has all the regions or pages that rdmad takes of it: %s in %d regions",
                        spec_.port, FormatBytes(totals_->host_bytes), totals_->regions.load()));
}

absl::Status RegionCache::Explain(const absl::Status& error, const Slice& range) const {
  absl::Status told = ResourceExhausted("registering %s with %s, which would make %d regions: %s",
                                        FormatBytes(range.size_bytes), spec_.port,
                                        totals_->regions.load(), error.message());
  if (range.segment->gpu() != nullptr) return told;
  if (!absl::IsResourceExhausted(error)) return Diagnose(Problem::kRegistrationFailed, told);
  return Diagnose(Problem::kTooManyRegistrations, spec_.ledger->BlameLimit(told));
}

void RegionCache::ListAhead(const Table& table, const SegmentRef& successor, Segment::Jobs& jobs) {
  const auto known = successor->FindRegistration<Table>(this);
  const MutexLock lock(mutex_);
  for (size_t i = 0; i < table.chunks.size() && i * table.chunk_bytes < successor->size_bytes();
       ++i) {
    if (table.chunks[i].region == nullptr || (known != nullptr && known->chunks[i].pages != 0))
      continue;
    jobs.emplace_back(
        [cache = shared_from_this(), range = table.RangeOf(successor, i), method = table.method] {
          // The first real use retries, and reports any error.
          cache->Obtain(range, method, Need::kLater).IgnoreError();
          // Registering allocated its pages again.
          if (range.segment->discarded()) range.segment->Discard();
        });
  }
}

}  // namespace rdmad
