#pragma once

// The fabric between modelled hosts: Unix sockets in a folder that they share.

#include <array>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "tests/doubles/gpu_space.h"
#include "tests/doubles/host.h"

namespace rdmad::doubles {

using Label = std::array<char, 48>;
Label ToLabel(const std::string& text);

struct Packet {
  // Where it comes from.
  Label host, nic, kind, wiring, router;
  uint32_t station = 0;
  int roce_version = 0;
  int mtu = 0;

  // What it asks for.
  Ip to_ip = {};
  int to_lid = 0;
  uint64_t key = 0;
  uint64_t address = 0;
  uint64_t size_bytes = 0;

  static Packet From(const Nic& nic, uint32_t station);
};

enum class Verdict : uint8_t { kDone, kSilence, kBadKey, kBadRequest };

struct Answer {
  Verdict verdict = Verdict::kSilence;
  std::string bytes;
};

// Whether cables, switches and routers carry the packet to `nic`.
bool Reaches(const Packet& packet, const Nic& nic);

// Whether that address answers ARP or neighbour discovery from `nic`, or a router does for it.
bool AnswersArp(const Nic& nic, const Ip& ip);

// Something that packets can be sent to, under a number that is unique on the wire.
class Station {
 public:
  using Serve = std::function<Answer(const Packet&)>;  // On its own thread, without the lock.

  explicit Station(Serve serve);
  ~Station();

  uint32_t number() const { return number_; }

 private:
  uint32_t number_ = 0;
  std::string path_;
  int socket_ = -1;
  std::thread thread_;
};

// Sends from `nic`, at its speed and with its faults.
Answer Send(const Nic& nic, uint32_t station, const Packet& packet);

// The registered memory of one protection domain. Under the lock.
class Regions {
 public:
  struct Region {
    char* data = nullptr;
    uint64_t base = 0;  // The address that peers give for `data`.
    uint64_t size_bytes = 0;
    bool remote_read = false;
    bool sink = false;
    uint64_t dma_buf = 0;  // Its ID, if it was registered by one.

    // Add sets these.
    Range* on_gpu = nullptr;
    std::string nic;
    uint64_t pages = 0;
  };

  // Takes as long as the kernel would to pin those pages. Not under the lock.
  static void WaitForPinning(const Nic& nic, uint64_t size_bytes);

  // Returns an error number, as the NIC and the kernel would.
  int Add(const Nic& nic, uint64_t key, Region region);
  void Remove(uint64_t key);
  bool empty() const { return by_key_.empty(); }

  Answer Read(const Packet& packet) const;
  bool MayWrite(uint64_t key, const void* target, uint64_t size_bytes) const;

  // Returns false if the bytes cannot get there.
  static bool Write(const Nic& nic, void* target, std::string bytes);

 private:
  std::map<uint64_t, Region> by_key_;
};

// A NIC's engine for one queue: runs jobs on its own thread until it is destroyed.
class Engine {
 public:
  explicit Engine(bool in_order) : in_order_(in_order), thread_([this] { Run(); }) {}
  ~Engine();

  void Post(std::function<void()> job);

  // For a job: returns false early if the engine is being destroyed.
  bool Sleep(std::chrono::milliseconds time);

 private:
  void Run();

  const bool in_order_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
  bool stopping_ = false;
  std::thread thread_;
};

// A descriptor that is readable once for each event.
int NewEventCounter();
void Signal(int counter);
bool TakeSignal(int counter);

uint32_t Random(uint32_t below);

}  // namespace rdmad::doubles
