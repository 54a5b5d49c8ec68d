#pragma once

// What a process's modelled GPUs can address, which the CUDA double and the NICs share. A device
// address is a page that the CPU may not touch, so following one crashes the program. All of this
// is used under the lock.

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>

namespace rdmad::doubles {

// An allocation on a GPU. It is a memfd named "gpu-N", so that tests can see who keeps it.
struct Physical {
  static std::shared_ptr<Physical> Create(int gpu, uint64_t size_bytes, bool for_rdma);
  static std::shared_ptr<Physical> Import(int fd);  // Null if it is not one.
  ~Physical();

  int fd = -1;
  int claim = -1;
  int gpu = 0;  // Its place in the profile.
  bool for_rdma = false;
  uint64_t size_bytes = 0;
  char* bytes = nullptr;
};

// A mapped allocation, or pinned host memory.
struct Range {
  uint64_t start = 0;
  uint64_t size_bytes = 0;
  std::shared_ptr<Physical> physical;  // Null on the host.
  std::map<int, bool> may_write;       // By GPU, for each that may read.
  std::multiset<uint64_t> windows;     // For each registration: its dma-buf, or zero for peermem's.

  char* BytesAt(uint64_t address) const;
};

std::map<uint64_t, Range>& Ranges();  // By start.

// Null unless one range holds all of it.
Range* FindRange(uint64_t address, uint64_t size_bytes = 1);

// How much of a GPU's BAR1 this process takes.
uint64_t WindowBytes(int gpu);

// What a NIC writes to a GPU stays in flight until that GPU is flushed.
void DeferWrite(const Range& range, uint64_t address, std::string bytes);
void FlushWrites(int gpu);

// A descriptor that stands for those addresses, and whether one covers the bytes at an offset.
int NewDmaBuf(uint64_t address, uint64_t size_bytes);
uint64_t IdOfDmaBuf(int fd);
bool DmaBufCovers(int fd, uint64_t offset, uint64_t address, uint64_t size_bytes);

}  // namespace rdmad::doubles
