#include "tests/doubles/wire.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>
#include <random>

namespace rdmad::doubles {
namespace {

constexpr uint32_t kStations = 0xFFFF;  // So that a number can stand for a port of rdma_cm too.
constexpr uint64_t kLargerThanAProbe = 40'000;

std::string StationPath(uint32_t number) {
  return CurrentProfile()->wire + "/" + std::to_string(number);
}

sockaddr_un AddressOf(const std::string& path) {
  sockaddr_un address = {.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  return address;
}

bool Receive(int socket, void* into, size_t size) {
  return size == 0 || recv(socket, into, size, MSG_WAITALL) == static_cast<ssize_t>(size);
}

Gpu OwnerOf(const Range& range) { return CurrentProfile()->gpus.at(range.physical->gpu); }

// Null for host memory.
Range* FindOnGpu(const void* start) {
  Range* range = FindRange(reinterpret_cast<uintptr_t>(start));
  return range != nullptr && range->physical != nullptr ? range : nullptr;
}

int TryToMapGpu(const Nic& nic, const Regions::Region& region) {
  const Range& range = *region.on_gpu;
  if (FindRange(reinterpret_cast<uintptr_t>(region.data), region.size_bytes) == nullptr) {
    return Breach("a registration that spans GPU allocations", EINVAL);
  }
  if (!range.physical->for_rdma)
    return Breach("GPU memory that is not for RDMA was registered", EFAULT);
  if (region.dma_buf != 0 && !nic.dma_buf) return EOPNOTSUPP;
  if (region.dma_buf == 0 && !CurrentProfile()->peermem) return EFAULT;
  if (range.windows.contains(region.dma_buf)) return 0;
  return WindowBytes(range.physical->gpu) + range.size_bytes > OwnerOf(range).window_bytes ? ENOMEM
                                                                                           : 0;
}

// Of each NIC's table, which all its domains share.
uint64_t& PagesInUse(const std::string& nic) {
  static auto* pages = new std::map<std::string, uint64_t>();
  return (*pages)[nic];
}

uint64_t CountPages(const Regions::Region& region) {
  const bool is_huge =
      FindOnGpu(region.data) != nullptr || IsInHugePages(region.data, region.size_bytes);
  return 1 + ((region.size_bytes - 1) / (is_huge ? 2 << 20U : 4096));
}

void Transmit(int socket, const void* from, size_t size) { send(socket, from, size, MSG_NOSIGNAL); }

}  // namespace

Label ToLabel(const std::string& text) {
  Label label = {};
  text.copy(label.data(), label.size() - 1);
  return label;
}

Packet Packet::From(const Nic& nic, uint32_t station) {
  return {.host = ToLabel(CurrentProfile()->name),
          .nic = ToLabel(nic.name),
          .kind = ToLabel(nic.kind),
          .wiring = ToLabel(nic.wiring),
          .router = ToLabel(nic.router),
          .station = station};
}

bool Reaches(const Packet& packet, const Nic& nic) {
  if (packet.host == ToLabel(CurrentProfile()->name) && packet.nic == ToLabel(nic.name)) {
    return nic.up && nic.loopback;
  }
  const bool routed =
      !nic.router.empty() && packet.router == ToLabel(nic.router) && packet.roce_version != 1;
  const bool dropped = nic.drops_version != 0 && packet.roce_version == nic.drops_version;
  return nic.up && !nic.cut && !dropped && packet.kind == ToLabel(nic.kind) &&
         (packet.wiring == ToLabel(nic.wiring) || routed);
}

bool AnswersArp(const Nic& nic, const Ip& ip) {
  std::string wiring;
  std::getline(std::ifstream(CurrentProfile()->wire + "/address-" + FormatIp(ip)), wiring);
  return wiring == nic.wiring || !nic.router.empty();
}

Station::Station(Serve serve) : socket_(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  for (bool bound = false; !bound;) {
    number_ = 1 + Random(kStations);
    path_ = StationPath(number_);
    const sockaddr_un address = AddressOf(path_);
    bound = bind(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0;
    if (!bound && errno != EADDRINUSE) std::abort();
  }
  listen(socket_, SOMAXCONN);
  thread_ = std::thread([this, serve = std::move(serve)] {
    for (int peer = 0; (peer = accept4(socket_, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;
         close(peer)) {
      Packet packet;
      if (!Receive(peer, &packet, sizeof(packet))) continue;
      const Answer answer = serve(packet);
      const std::array<uint64_t, 2> header = {static_cast<uint64_t>(answer.verdict),
                                              answer.bytes.size()};
      Transmit(peer, header.data(), sizeof(header));
      Transmit(peer, answer.bytes.data(), answer.bytes.size());
    }
  });
}

Station::~Station() {
  unlink(path_.c_str());
  shutdown(socket_, SHUT_RDWR);
  thread_.join();
  close(socket_);
}

Answer Send(const Nic& nic, uint32_t station, const Packet& packet) {
  Answer answer;
  const int peer = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const sockaddr_un address = AddressOf(StationPath(station));
  std::array<uint64_t, 2> header = {};
  if (nic.up && connect(peer, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0) {
    Transmit(peer, &packet, sizeof(packet));
    if (Receive(peer, header.data(), sizeof(header))) {
      answer.bytes.resize(header[1]);
      if (Receive(peer, answer.bytes.data(), header[1]))
        answer.verdict = static_cast<Verdict>(header[0]);
    }
  }
  close(peer);
  if (nic.corrupt && answer.bytes.size() > kLargerThanAProbe) answer.bytes[kLargerThanAProbe] ^= 1;
  if (nic.bytes_per_second != 0) usleep(answer.bytes.size() * 1'000'000 / nic.bytes_per_second);
  return answer;
}

void Regions::WaitForPinning(const Nic& nic, uint64_t size_bytes) {
  if (size_bytes == nic.free_region_bytes) return;
  std::this_thread::sleep_for(std::chrono::duration<double>(
      nic.register_seconds_per_gib * static_cast<double>(size_bytes) / (1U << 30U)));
}

int Regions::Add(const Nic& nic, uint64_t key, Region region) {
  if (region.size_bytes == 0) return Breach("a registration of no bytes", EINVAL);
  if (region.size_bytes > nic.max_mr_size)
    return Breach("a registration beyond max_mr_size", EINVAL);
  if (std::cmp_greater_equal(by_key_.size(), nic.max_mr))
    return Breach("more than max_mr regions", ENOMEM);
  if (nic.mr_failure_after != 0 && std::cmp_greater_equal(by_key_.size(), nic.mr_failure_after))
    return ENOMEM;
  region.nic = nic.name;
  region.pages = CountPages(region);
  if (nic.max_pages != 0 && PagesInUse(nic.name) + region.pages > nic.max_pages) {
    Note("out_of_pages " + nic.name);
    return nic.kind == "efa" ? ENOMEM : EIO;
  }
  if (region.on_gpu = FindOnGpu(region.data); region.on_gpu != nullptr) {
    if (const int error = TryToMapGpu(nic, region); error != 0) return error;
    region.on_gpu->windows.insert(region.dma_buf);
  } else if (!TryToPin(region.size_bytes)) {
    return ENOMEM;
  }
  PagesInUse(nic.name) += region.pages;
  by_key_[key] = region;
  Note("register " + nic.name + " " + std::to_string(region.size_bytes));
  return 0;
}

void Regions::Remove(uint64_t key) {
  const Region region = by_key_.extract(key).mapped();
  PagesInUse(region.nic) -= region.pages;
  if (region.on_gpu == nullptr) return Unpin(region.size_bytes);
  region.on_gpu->windows.erase(region.on_gpu->windows.find(region.dma_buf));
}

bool Regions::Write(const Nic& nic, void* target, std::string bytes) {
  const Range* range = FindOnGpu(target);
  if (range == nullptr) {
    bytes.copy(static_cast<char*>(target), bytes.size());
    return true;
  }
  if (OwnerOf(*range).behind_acs) return false;
  if (OwnerOf(*range).corrupt && bytes.size() > kLargerThanAProbe) bytes[kLargerThanAProbe] ^= 1;
  Note("to_gpu " + nic.name + " " + std::to_string(bytes.size()) + " " +
       std::to_string(range->physical->gpu));
  DeferWrite(*range, reinterpret_cast<uintptr_t>(target), std::move(bytes));
  if (OwnerOf(*range).orders_rdma_writes) FlushWrites(range->physical->gpu);
  return true;
}

Answer Regions::Read(const Packet& packet) const {
  const auto found = by_key_.find(packet.key);
  if (found == by_key_.end() || !found->second.remote_read) return {Verdict::kBadKey};
  const Region& region = found->second;
  const uint64_t offset = packet.address - region.base;
  if (offset > region.size_bytes || packet.size_bytes > region.size_bytes - offset)
    return {Verdict::kBadKey};
  Note("served " + region.nic + " " + std::to_string(packet.size_bytes));
  if (region.on_gpu == nullptr) return {Verdict::kDone, {region.data + offset, packet.size_bytes}};
  Note("from_gpu " + region.nic + " " + std::to_string(packet.size_bytes) + " " +
       std::to_string(region.on_gpu->physical->gpu));
  return {Verdict::kDone,
          {region.on_gpu->BytesAt(reinterpret_cast<uintptr_t>(region.data) + offset),
           packet.size_bytes}};
}

bool Regions::MayWrite(uint64_t key, const void* target, uint64_t size_bytes) const {
  const auto found = by_key_.find(key);
  if (found == by_key_.end() || !found->second.sink) return false;
  const auto* start = static_cast<const char*>(target);
  return start >= found->second.data &&
         start + size_bytes <= found->second.data + found->second.size_bytes;
}

Engine::~Engine() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Engine::Post(std::function<void()> job) {
  const std::scoped_lock lock(mutex_);
  jobs_.insert(in_order_ ? jobs_.end() : jobs_.begin() + Random(jobs_.size() + 1), std::move(job));
  changed_.notify_all();
}

bool Engine::Sleep(std::chrono::milliseconds time) {
  std::unique_lock lock(mutex_);
  return !changed_.wait_for(lock, time, [this] { return stopping_; });
}

void Engine::Run() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return stopping_ || !jobs_.empty(); });
    if (stopping_) return;
    const std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    job();
    lock.lock();
  }
}

int NewEventCounter() { return eventfd(0, EFD_SEMAPHORE | EFD_CLOEXEC); }

void Signal(int counter) { eventfd_write(counter, 1); }

bool TakeSignal(int counter) {
  if ((fcntl(counter, F_GETFL) & O_NONBLOCK) == 0) Breach("a read of events that would block");
  eventfd_t one = 0;
  return eventfd_read(counter, &one) == 0;
}

uint32_t Random(uint32_t below) { return std::random_device()() % below; }

}  // namespace rdmad::doubles
