// libfabric: endpoints, their queues, and reads.

#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_ext.h>
#include <rdma/fi_rma.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <fstream>

#include "tests/doubles/efa.h"

namespace rdmad::doubles {
namespace {

constexpr int kDepth = 12;  // Fewer than the product would like.
constexpr int kBadRemoteKey = 7;
constexpr int kUnknownPeer = 14;
constexpr std::chrono::seconds kEmulationPatience(2);

using Name = std::array<uint32_t, 8>;  // The station, and zeros.

struct Child {
  EfaDomain* domain = nullptr;
  int endpoints = 0;
};

struct AddressVector : fid_av, Child {
  std::vector<uint32_t> stations;
};

struct Completions : fid_cq, Child {
  std::deque<fi_cq_err_entry> entries;
  std::atomic<uint64_t> polls = 0;
  int outstanding = 0;
};

struct Endpoint : fid_ep, Child {
  AddressVector* peers = nullptr;
  Completions* completions = nullptr;
  bool has_event_queue = false;
  bool greeted = false;
  std::unique_ptr<Station> station;
  std::unique_ptr<Engine> engine;
};

template <typename T>
int Close(fid* closed) {
  auto* object = reinterpret_cast<T*>(closed);
  const auto lock = Lock();
  if (object->endpoints != 0) return Breach("a queue was closed before its endpoint", -FI_EBUSY);
  --object->domain->children;
  delete object;
  return 0;
}

template <typename T>
T* Make(fid_domain* domain, fi_ops* operations, size_t kind) {
  auto* object = new T();
  object->fid = {.fclass = kind, .ops = operations};
  object->domain = static_cast<EfaDomain*>(domain);
  const auto lock = Lock();
  ++object->domain->children;
  return object;
}

int Insert(fid_av* av, const void* name, size_t /*count*/, fi_addr_t* out, uint64_t /*flags*/,
           void* /*context*/) {
  const auto lock = Lock();
  auto& stations = static_cast<AddressVector*>(av)->stations;
  *out = stations.size();
  std::memcpy(&stations.emplace_back(), name, sizeof(uint32_t));
  if (std::ranges::count(stations, stations.back()) > 1)
    Breach("two peers at one place would crash it");
  return 1;
}

int Remove(fid_av* av, fi_addr_t* peer, size_t /*count*/, uint64_t /*flags*/) {
  const auto lock = Lock();
  static_cast<AddressVector*>(av)->stations.at(*peer) = 0;
  return 0;
}

int OpenAddressVector(fid_domain* domain, fi_av_attr* attributes, fid_av** out, void* /*context*/) {
  static fi_ops operations = {.close = Close<AddressVector>};
  static fi_ops_av calls = {.insert = Insert, .remove = Remove};
  if (attributes->type != FI_AV_TABLE) return Breach("EFA wants FI_AV_TABLE", -FI_EINVAL);
  (*out = Make<AddressVector>(domain, &operations, FI_CLASS_AV))->ops = &calls;
  return 0;
}

ssize_t ReadCompletions(fid_cq* cq, void* into, size_t room) {
  auto& queue = *static_cast<Completions*>(cq);
  ++queue.polls;
  const auto lock = Lock();
  size_t count = 0;
  for (; count < room && !queue.entries.empty() && queue.entries.front().err == 0;
       queue.entries.pop_front()) {
    static_cast<fi_cq_entry*>(into)[count++] = {queue.entries.front().op_context};
    --queue.outstanding;
  }
  if (count > 0) return static_cast<ssize_t>(count);
  return queue.entries.empty() ? -FI_EAGAIN : -FI_EAVAIL;
}

ssize_t ReadFailure(fid_cq* cq, fi_cq_err_entry* into, uint64_t /*flags*/) {
  const auto lock = Lock();
  auto& entries = static_cast<Completions*>(cq)->entries;
  *into = entries.front();
  entries.pop_front();
  return 1;
}

int OpenCompletions(fid_domain* domain, fi_cq_attr* attributes, fid_cq** out, void* /*context*/) {
  static fi_ops operations = {.close = Close<Completions>};
  static fi_ops_cq calls = {.read = ReadCompletions, .readerr = ReadFailure};
  if (attributes->wait_obj != FI_WAIT_NONE) return Breach("EFA has no wait objects", -FI_ENOSYS);
  (*out = Make<Completions>(domain, &operations, FI_CLASS_CQ))->ops = &calls;
  return 0;
}

Answer Serve(const Endpoint& endpoint, const Packet& packet) {
  if (!Reaches(packet, CurrentNic(endpoint.domain->nic))) return {};
  // Without the device's help, the target's software answers, and only while it is polled.
  const bool emulated = !packet.native_read || !endpoint.domain->native_read;
  const auto deadline = std::chrono::steady_clock::now() + kEmulationPatience;
  for (const uint64_t polls = endpoint.completions->polls;
       emulated && endpoint.completions->polls == polls;) {
    if (std::chrono::steady_clock::now() > deadline) return {};
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  const auto lock = Lock();
  if (std::ranges::count(endpoint.peers->stations, packet.station) == 0)
    return {Verdict::kBadRequest};
  Answer answer = endpoint.domain->regions.Read(packet);
  if (emulated && answer.verdict == Verdict::kDone) answer.verdict = Verdict::kDoneEmulated;
  return answer;
}

void CountNativeBytes(const std::string& nic, uint64_t size_bytes) {
  const std::string path = CurrentProfile()->folder + "/sys/class/infiniband/" + nic +
                           "/ports/1/hw_counters/rdma_read_bytes";
  uint64_t total = 0;
  std::ifstream(path) >> total;
  std::fstream(path, std::ios::in | std::ios::out) << total + size_bytes << "\n";
}

struct Request {
  void* target;
  std::optional<uint64_t> local_key;
  uint32_t peer;
  Packet packet;
  void* context;
};

// A read from a peer that does not answer never completes.
void Execute(Endpoint& endpoint, const Request& request) {
  const Nic nic = CurrentNic(endpoint.domain->nic);
  const Answer answer = Send(nic, request.peer, request.packet);
  const uint64_t size = request.packet.size_bytes;
  if (answer.verdict == Verdict::kSilence) return;
  const auto lock = Lock();
  fi_cq_err_entry entry = {.op_context = request.context};
  if (answer.verdict == Verdict::kBadKey || answer.verdict == Verdict::kBadRequest) {
    entry.err = FI_EIO;
    entry.prov_errno = answer.verdict == Verdict::kBadKey ? kBadRemoteKey : kUnknownPeer;
  } else if (request.local_key &&
             !endpoint.domain->regions.MayWrite(*request.local_key, request.target, size)) {
    entry.err = Breach("a read's target was deregistered under it", FI_EIO);
  } else if (!Regions::Write(nic, request.target, answer.bytes)) {
    entry.err = FI_EIO;
  } else {
    std::memset(request.context, 0xEF, sizeof(fi_context2));  // FI_CONTEXT2 lends it this.
    if (answer.verdict == Verdict::kDone) CountNativeBytes(nic.name, size);
    Note("read " + nic.name + " " + std::to_string(size) + " 0");
  }
  endpoint.completions->entries.push_back(entry);
}

ssize_t Read(fid_ep* ep, void* target, size_t size, void* descriptor, fi_addr_t peer,
             uint64_t address, uint64_t key, void* context) {
  auto& endpoint = *static_cast<Endpoint*>(ep);
  const Nic nic = CurrentNic(endpoint.domain->nic);
  if (size > nic.max_message) return Breach("a read beyond max_msg_size", -FI_EMSGSIZE);
  const auto lock = Lock();
  if (!std::exchange(endpoint.greeted, true) || endpoint.completions->outstanding == kDepth)
    return -FI_EAGAIN;
  Request request = {target, std::nullopt, endpoint.peers->stations.at(peer),
                     Packet::From(nic, endpoint.station->number()), context};
  if ((endpoint.domain->memory_mode & FI_MR_LOCAL) != 0) {
    request.local_key = descriptor == nullptr ? 0 : *static_cast<uint64_t*>(descriptor);
    if (!endpoint.domain->regions.MayWrite(*request.local_key, target, size)) {
      return Breach("a read with the wrong descriptor", -FI_EINVAL);
    }
  }
  request.packet.native_read = endpoint.domain->native_read;
  request.packet.key = key;
  request.packet.address = address;
  request.packet.size_bytes = size;
  ++endpoint.completions->outstanding;
  endpoint.engine->Post([&endpoint, request] { Execute(endpoint, request); });
  return 0;
}

int Bind(fid* bound, fid* other, uint64_t /*flags*/) {
  const auto lock = Lock();
  auto& endpoint = *reinterpret_cast<Endpoint*>(bound);
  if (other->fclass == FI_CLASS_AV)
    ++(endpoint.peers = reinterpret_cast<AddressVector*>(other))->endpoints;
  if (other->fclass == FI_CLASS_CQ)
    ++(endpoint.completions = reinterpret_cast<Completions*>(other))->endpoints;
  if (other->fclass == FI_CLASS_EQ) endpoint.has_event_queue = true;
  return 0;
}

int Enable(fid* enabled, int /*command*/, void* /*argument*/) {
  auto& endpoint = *reinterpret_cast<Endpoint*>(enabled);
  if (!endpoint.has_event_queue) Breach("with no event queue, an error would abort the process");
  if (endpoint.peers == nullptr || endpoint.completions == nullptr)
    return Breach("a queue is not bound", -FI_ENOCQ);
  endpoint.station = std::make_unique<Station>(
      [&endpoint](const Packet& packet) { return Serve(endpoint, packet); });
  endpoint.engine = std::make_unique<Engine>(/*in_order=*/false);
  return 0;
}

int CloseEndpoint(fid* closed) {
  auto& endpoint = *reinterpret_cast<Endpoint*>(closed);
  endpoint.engine.reset();
  endpoint.station.reset();
  {
    const auto lock = Lock();
    --endpoint.peers->endpoints;
    --endpoint.completions->endpoints;
  }
  return Close<Endpoint>(closed);
}

int GetName(fid* of, void* into, size_t* size) {
  const Name name = {reinterpret_cast<Endpoint*>(of)->station->number()};
  if (std::exchange(*size, sizeof(name)) < sizeof(name)) return -FI_ETOOSMALL;
  std::memcpy(into, name.data(), sizeof(name));
  return 0;
}

int GetOption(fid* of, int /*level*/, int option, void* value, size_t* /*size*/) {
  const EfaDomain& domain = *reinterpret_cast<Endpoint*>(of)->domain;
  if (!domain.has_options || option != FI_OPT_EFA_RNR_RETRY + 1) return -FI_ENOPROTOOPT;
  *static_cast<bool*>(value) = !domain.native_read;
  return 0;
}

int SetOption(fid* of, int /*level*/, int option, const void* value, size_t /*size*/) {
  auto& endpoint = *reinterpret_cast<Endpoint*>(of);
  if (endpoint.station != nullptr)
    return Breach("an option was set after fi_enable", -FI_EOPBADSTATE);
  if (option != FI_OPT_FI_HMEM_P2P) return 0;
  const auto profile = CurrentProfile();
  if (!profile->peermem && !profile->gpus.front().dma_buf) return -FI_EOPNOTSUPP;
  endpoint.domain->requires_peer_to_peer = *static_cast<const int*>(value) == FI_HMEM_P2P_REQUIRED;
  return 0;
}

int OpenEndpoint(fid_domain* domain, fi_info* /*info*/, fid_ep** out, void* /*context*/) {
  static fi_ops operations = {.close = CloseEndpoint, .bind = Bind, .control = Enable};
  static fi_ops_ep options = {.getopt = GetOption, .setopt = SetOption};
  static fi_ops_cm naming = {.getname = GetName};
  static fi_ops_rma reading = {.read = Read};
  fid_ep* endpoint = *out = Make<Endpoint>(domain, &operations, FI_CLASS_EP);
  endpoint->ops = &options;
  endpoint->cm = &naming;
  endpoint->rma = &reading;
  return 0;
}

}  // namespace

void AddEndpointOperations(fi_ops_domain& operations) {
  operations.av_open = OpenAddressVector;
  operations.cq_open = OpenCompletions;
  operations.endpoint = OpenEndpoint;
}

int OpenEventQueue(fid_fabric* /*fabric*/, fi_eq_attr* /*attributes*/, fid_eq** out,
                   void* /*context*/) {
  static fi_ops operations = {.close = [](fid* closed) {
    delete reinterpret_cast<fid_eq*>(closed);
    return 0;
  }};
  static fi_ops_eq calls = {
      .read = [](fid_eq*, uint32_t*, void*, size_t, uint64_t) -> ssize_t { return -FI_EAGAIN; }};
  *out = new fid_eq{.fid = {.fclass = FI_CLASS_EQ, .ops = &operations}, .ops = &calls};
  return 0;
}

}  // namespace rdmad::doubles
