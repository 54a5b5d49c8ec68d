#include "tests/doubles/gpu_space.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <vector>

#include "tests/doubles/gpu_ledger.h"

namespace rdmad::doubles {
namespace {

struct Write {
  std::shared_ptr<Physical> physical;
  char* target;
  std::string bytes;
};

std::vector<Write>& WritesInFlight() {
  static auto* writes = new std::vector<Write>();
  return *writes;
}

std::shared_ptr<Physical> Adopt(int fd, int gpu, bool for_rdma) {
  struct stat file = {};
  fstat(fd, &file);
  auto made = std::make_shared<Physical>();
  made->fd = fd;
  made->claim = ClaimGpuMemory(gpu, file.st_ino, file.st_size);
  made->gpu = gpu;
  made->for_rdma = for_rdma;
  made->size_bytes = file.st_size;
  made->bytes =
      static_cast<char*>(mmap(nullptr, file.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
  return made;
}

}  // namespace

std::shared_ptr<Physical> Physical::Create(int gpu, uint64_t size_bytes, bool for_rdma) {
  const int fd = memfd_create(("gpu-" + std::to_string(gpu)).c_str(), MFD_CLOEXEC);
  if (ftruncate(fd, static_cast<off_t>(size_bytes)) != 0) std::abort();
  std::shared_ptr<Physical> made = Adopt(fd, gpu, for_rdma);
  // CUDA does not promise zeros. A large allocation is seldom used to its end.
  std::memset(made->bytes, 0xCD, std::min<uint64_t>(size_bytes, 32U << 20U));
  return made;
}

std::shared_ptr<Physical> Physical::Import(int fd) {
  constexpr std::string_view kPrefix = "/memfd:gpu-";
  std::error_code ignored;
  const std::string name =
      std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd), ignored);
  if (!name.starts_with(kPrefix)) return nullptr;
  return Adopt(fcntl(fd, F_DUPFD_CLOEXEC, 0), std::stoi(name.substr(kPrefix.size())), false);
}

Physical::~Physical() {
  munmap(bytes, size_bytes);
  close(fd);
  close(claim);
}

char* Range::BytesAt(uint64_t address) const {
  if (physical != nullptr) return physical->bytes + (address - start);
  return reinterpret_cast<char*>(address);  // NOLINT(performance-no-int-to-ptr)
}

std::map<uint64_t, Range>& Ranges() {
  static auto* ranges = new std::map<uint64_t, Range>();
  return *ranges;
}

Range* FindRange(uint64_t address, uint64_t size_bytes) {
  const auto after = Ranges().upper_bound(address);
  if (after == Ranges().begin()) return nullptr;
  Range& range = std::prev(after)->second;
  return address + size_bytes <= range.start + range.size_bytes ? &range : nullptr;
}

uint64_t WindowBytes(int gpu) {
  uint64_t size_bytes = 0;
  for (const auto& [start, range] : Ranges()) {
    if (range.physical == nullptr || range.physical->gpu != gpu) continue;
    size_bytes += std::set(range.windows.begin(), range.windows.end()).size() * range.size_bytes;
  }
  return size_bytes;
}

void DeferWrite(const Range& range, uint64_t address, std::string bytes) {
  WritesInFlight().push_back({range.physical, range.BytesAt(address), std::move(bytes)});
}

void FlushWrites(int gpu) {
  std::erase_if(WritesInFlight(), [gpu](const Write& write) {
    if (write.physical->gpu == gpu) write.bytes.copy(write.target, write.bytes.size());
    return write.physical->gpu == gpu;
  });
}

int NewDmaBuf(uint64_t address, uint64_t size_bytes) {
  const int fd = memfd_create("dma-buf", MFD_CLOEXEC);
  const std::array<uint64_t, 2> record = {address, size_bytes};
  if (write(fd, record.data(), sizeof(record)) < 0) std::abort();
  return fd;
}

uint64_t IdOfDmaBuf(int fd) {
  struct stat file = {};
  fstat(fd, &file);
  return file.st_ino;
}

bool DmaBufCovers(int fd, uint64_t offset, uint64_t address, uint64_t size_bytes) {
  std::array<uint64_t, 2> record = {};
  return pread(fd, record.data(), sizeof(record), 0) == sizeof(record) &&
         record[0] + offset == address && offset + size_bytes <= record[1];
}

}  // namespace rdmad::doubles
