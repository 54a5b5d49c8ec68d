#include "transports/segment.h"

#include <fcntl.h>
#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bitset>
#include <cerrno>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/descriptors.h"
#include "common/page_tables.h"
#include "common/status.h"

namespace rdmad {
namespace {

constexpr size_t kMaxNumaNodes = 1024;

}  // namespace

absl::StatusOr<SegmentRef> Segment::Create(uint64_t id, uint64_t size_bytes) {
  // Exempt the daemon's own pools from the descriptor limit: they are few, and peers need them.
  if (id != kUnlisted) RDMAD_RETURN_IF_ERROR(CheckDescriptorsFor(DescriptorUse::kSegment));
  UniqueFd fd(memfd_create("rdmad-segment", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd.valid()) return ErrnoError(errno, "memfd_create");
  if (ftruncate(fd.get(), static_cast<off_t>(size_bytes)) != 0) {
    return ErrnoError(errno, "ftruncate");
  }
  if (fcntl(fd.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return ErrnoError(errno, "sealing a memfd");
  }
  RDMAD_ASSIGN_OR_RETURN(Mapping mapping, Mapping::Of(fd.get(), Access::kReadWrite));
  return std::make_shared<Segment>(id, std::move(fd), std::move(mapping));
}

absl::StatusOr<SegmentRef> Segment::CreateOnGpu(uint64_t id, uint64_t size_bytes,
                                                std::shared_ptr<Gpu> gpu) {
  RDMAD_ASSIGN_OR_RETURN(auto memory, gpu->context().Allocate(size_bytes));
  return std::make_shared<Segment>(id, size_bytes, std::move(gpu), std::move(memory));
}

Segment::Segment(uint64_t id, UniqueFd fd, Mapping mapping)
    : id_(id),
      fd_(std::move(fd)),
      mapping_(std::make_shared<Mapping>(std::move(mapping))),
      data_(mapping_->data()),
      size_bytes_(mapping_->size_bytes()) {}

Segment::Segment(uint64_t id, uint64_t size_bytes, std::shared_ptr<Gpu> gpu,
                 std::shared_ptr<GpuMemory> memory)
    : id_(id),
      gpu_(std::move(gpu)),
      gpu_memory_(std::move(memory)),
      data_(gpu_memory_->data()),
      size_bytes_(size_bytes) {}

std::shared_ptr<const void> Segment::KeepMapped() const {
  if (gpu_ != nullptr) return gpu_memory_;
  return mapping_;
}

absl::StatusOr<UniqueFd> Segment::Share(Access access) const {
  if (gpu_ != nullptr) return gpu_memory_->Share();
  // Opening the file anew is the only way to drop write access from a descriptor.
  const std::string path = absl::StrCat("/proc/self/fd/", fd());
  UniqueFd shared(
      open(path.c_str(), O_CLOEXEC | (access == Access::kReadOnly ? O_RDONLY : O_RDWR)));
  if (!shared.valid()) return ErrnoError(errno, "opening a segment through /proc/self/fd");
  return shared;
}

int Segment::FindNumaNode() const {
  int node = -1;
  const long rc = syscall(SYS_get_mempolicy, &node, nullptr, 0, data() + (size_bytes() / 2),
                          MPOL_F_NODE | MPOL_F_ADDR);
  return rc == 0 ? node : -1;
}

// Failure is ignored, because a sandbox may refuse mbind.
void Segment::PreferNumaNode(int node) {
  std::bitset<kMaxNumaNodes> mask;
  if (node < 0 || std::cmp_greater_equal(node, mask.size())) return;
  mask.set(node);
  syscall(SYS_mbind, data(), size_bytes(), MPOL_PREFERRED, &mask, mask.size(), 0);
}

absl::Status Segment::Populate(uint64_t from_bytes) {
  if (populated(from_bytes)) return absl::OkStatus();
  const MutexLock lock(populate_mutex_);
  if (populated(from_bytes)) return absl::OkStatus();
  const uint64_t start = from_bytes - (from_bytes % kHugePageBytes);
  const uint64_t size = populated_from_bytes_ - start;
  if (prefers_huge_pages_) TakeHugePages({data() + start, size});
  while (fallocate(fd(), 0, static_cast<off_t>(start), static_cast<off_t>(size)) != 0) {
    if (errno != EINTR) return ErrnoError(errno, "allocating a segment's pages");
  }
  populated_from_bytes_ = start;
  return absl::OkStatus();
}

void Segment::Discard() {
  discarded_ = true;
  MutexLock lock(entries_mutex_);
  std::vector<Entry> registered = std::exchange(entries_, {});
  lock.Unlock();
  registered.clear();
  if (gpu_ != nullptr) return;
  fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, static_cast<off_t>(size_bytes()));
}

Segment::Jobs Segment::ListRegistrationsFor(const SegmentRef& successor) const {
  MutexLock lock(entries_mutex_);
  const std::vector<Precedent> precedents = precedents_;
  lock.Unlock();
  Jobs jobs;
  for (const Precedent& precedent : precedents) precedent(successor, jobs);
  return jobs;
}

void Segment::AddPrecedent(Precedent precedent) {
  const MutexLock lock(entries_mutex_);
  precedents_.push_back(std::move(precedent));
}

absl::StatusOr<Segment::Registration> Segment::FindOrMake(
    const std::shared_ptr<const void>& nic,
    absl::FunctionRef<absl::StatusOr<Registration>()> make) {
  if (Registration found = Find(nic.get())) return found;
  const MutexLock one_at_a_time(register_mutex_);
  if (Registration found = Find(nic.get())) return found;
  DropOrphans();
  RDMAD_ASSIGN_OR_RETURN(Registration registration, make());
  const MutexLock lock(entries_mutex_);
  entries_.push_back({nic, registration});
  return registration;
}

// Drops the registrations of ports that have since closed. They still count against RLIMIT_MEMLOCK.
void Segment::DropOrphans() {
  std::vector<Entry> orphans;  // Destroyed after unlocking, because unpinning is slow.
  const MutexLock lock(entries_mutex_);
  const auto tail =
      std::ranges::partition(entries_, [](const Entry& entry) { return !entry.nic.expired(); });
  std::ranges::move(tail, std::back_inserter(orphans));
  entries_.erase(tail.begin(), tail.end());
}

Segment::Registration Segment::Find(const void* nic) const {
  const MutexLock lock(entries_mutex_);
  for (const Entry& entry : entries_) {
    if (entry.nic.lock().get() == nic) return entry.registration;
  }
  return nullptr;
}

}  // namespace rdmad
