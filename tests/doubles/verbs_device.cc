// libibverbs: devices, ports, events and memory.

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <map>

#include "tests/doubles/registration.h"
#include "tests/doubles/verbs.h"

#undef ibv_query_port
#undef ibv_reg_mr

namespace rdmad::doubles {
namespace {

constexpr int kGidSlots = 16;
constexpr std::chrono::milliseconds kWatchInterval(20);

std::string DescribeGids(const Nic& nic) {
  std::string text;
  for (const GidSlot& slot : nic.gids) text += std::to_string(slot.index) + slot.ip;
  return text;
}

// Turns changes to the profile into events.
void Watch(Context& context, Engine& engine, Nic before) {
  while (engine.Sleep(kWatchInterval)) {
    const Nic now = CurrentNic(context.nic);
    const auto raise = [&](ibv_event_type type) {
      const auto lock = Lock();
      context.events.push_back({.element = {.port_num = 1}, .event_type = type});
      Signal(context.async_fd);
    };
    if (now.up != before.up) raise(now.up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
    if (DescribeGids(now) != DescribeGids(before)) raise(IBV_EVENT_GID_CHANGE);
    if (now.lid != before.lid) raise(IBV_EVENT_LID_CHANGE);
    if (now.pkeys != before.pkeys) raise(IBV_EVENT_PKEY_CHANGE);
    if (now.resets != before.resets) raise(IBV_EVENT_DEVICE_FATAL);
    before = now;
  }
}

ibv_mr* Register(ibv_pd* domain, const MemoryRange& range, int access) {
  const Nic nic = CurrentNic(domain->context->device->name);
  const bool remote_write = (access & IBV_ACCESS_REMOTE_WRITE) != 0;
  if (remote_write && nic.kind != "iwarp") Breach("memory was opened to remote writes");
  ibv_mr* region = AddRegion(
      domain, static_cast<Domain*>(domain)->regions, range, (access & IBV_ACCESS_REMOTE_READ) != 0,
      (access & IBV_ACCESS_LOCAL_WRITE) != 0 && (remote_write || nic.kind != "iwarp"));
  if (region == nullptr) return nullptr;
  region->lkey = ~region->rkey;
  Note("ordering " + nic.name + (range.dma_buf != 0 ? " dma-buf" : " address") +
       ((access & IBV_ACCESS_RELAXED_ORDERING) != 0 ? " relaxed" : " strict"));
  return region;
}

thread_local Context* last_event_context = nullptr;

}  // namespace

ibv_device* FindDevice(const std::string& nic) {
  static auto* devices = new std::map<std::string, ibv_device>();
  const std::string kind = CurrentNic(nic).kind;
  const auto lock = Lock();
  const auto [entry, is_new] = devices->try_emplace(nic);
  ibv_device& device = entry->second;
  if (!is_new) return &device;
  nic.copy(device.name, sizeof(device.name) - 1);
  device.transport_type = kind == "iwarp" ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB;
  if (kind == "efa") device.transport_type = IBV_TRANSPORT_UNSPECIFIED;
  return &device;
}

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

ibv_device** ibv_get_device_list(int* count) {
  const auto profile = CurrentProfile();
  auto* list = new ibv_device*[profile->nics.size() + 1]();
  int listed = 0;
  for (const Nic& nic : profile->nics) {
    if (nic.node != "missing" && nic.provider == "present") list[listed++] = FindDevice(nic.name);
    if (nic.provider != "mismatched") continue;
    std::ignore =
        std::fprintf(stderr,
                     "libibverbs: Warning: Driver bnxt_re does not support the kernel ABI "
                     "of 6 (supports 1 to 1) for device /sys/class/infiniband/%s\n",
                     nic.name.c_str());
  }
  if (count != nullptr) *count = listed;
  return list;
}

void ibv_free_device_list(ibv_device** list) { delete[] list; }

ibv_context* ibv_open_device(ibv_device* device) {
  const Nic nic = CurrentNic(device->name);
  errno = EACCES;
  if (nic.node != "present") return nullptr;
  auto* context = new Context();
  context->device = device;
  context->nic = nic.name;
  context->resets = nic.resets;
  context->async_fd = NewEventCounter();
  context->ops.post_send = PostSend;
  context->ops.poll_cq = PollCompletions;
  context->ops.req_notify_cq = RequestNotification;
  context->watcher = std::make_unique<Engine>(true);
  context->watcher->Post(
      [context, engine = context->watcher.get(), nic] { Watch(*context, *engine, nic); });
  return context;
}

int ibv_close_device(ibv_context* closed) {
  const std::unique_ptr<Context> context(static_cast<Context*>(closed));
  context->watcher.reset();
  context->station.reset();
  close(context->async_fd);
  if (context->children != 0) Breach("a device was closed before what was made from it");
  if (context->unacknowledged != 0) Breach("an asynchronous event was never acknowledged");
  return 0;
}

int ibv_query_device(ibv_context* context, ibv_device_attr* limits) {
  const Nic nic = CurrentNic(context->device->name);
  *limits = {.max_mr_size = nic.max_mr_size,
             .vendor_id = nic.kind == "efa" ? 0x1D0FU : 0x02C9U,
             .max_qp_wr = nic.max_requests,
             .max_sge = 1,
             .max_cqe = 1 << 22,
             .max_mr = nic.max_mr,
             .max_qp_rd_atom = nic.read_depth,
             .max_qp_init_rd_atom = nic.read_depth,
             .phys_port_cnt = 1};
  return 0;
}

int ibv_query_port(ibv_context* context, uint8_t port, _compat_ibv_port_attr* out) {
  if (port != 1) return Breach("a query of a port that does not exist", EINVAL);
  const Nic nic = CurrentNic(context->device->name);
  if (nic.resets != static_cast<Context*>(context)->resets) return EIO;
  auto& attributes = *reinterpret_cast<ibv_port_attr*>(out);
  attributes.state = nic.up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
  attributes.active_mtu =
      static_cast<ibv_mtu>(std::countr_zero(static_cast<unsigned>(nic.mtu)) - 7);
  attributes.gid_tbl_len = nic.kind == "iwarp" ? 1 : kGidSlots;
  attributes.pkey_tbl_len = static_cast<uint16_t>(PartitionSlots(nic));
  attributes.max_msg_sz = static_cast<uint32_t>(nic.max_message);
  attributes.lid = static_cast<uint16_t>(nic.lid);
  attributes.link_layer =
      nic.kind == "infiniband" ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET;
  return 0;
}

int ibv_query_gid(ibv_context* context, uint8_t /*port*/, int index, ibv_gid* gid) {
  const Nic nic = CurrentNic(context->device->name);
  *gid = {};
  if (nic.kind == "iwarp") {  // It holds a MAC address.
    gid->raw[0] = 0x02;
    return index == 0 ? 0 : Breach("a GID index beyond the table", EINVAL);
  }
  const auto slot = std::ranges::find(nic.gids, index, &GidSlot::index);
  if (slot != nic.gids.end()) std::ranges::copy(ParseIp(slot->ip), gid->raw);
  return index < kGidSlots ? 0 : Breach("a GID index beyond the table", EINVAL);
}

// NOLINTNEXTLINE(bugprone-reserved-identifier, cert-dcl37-c, cert-dcl51-cpp)
int _ibv_query_gid_ex(ibv_context* context, uint32_t port, uint32_t index, ibv_gid_entry* entry,
                      uint32_t flags, size_t entry_size) {
  if (flags != 0 || entry_size < sizeof(*entry) || index >= kGidSlots) {
    return Breach("a malformed query of a GID", EINVAL);
  }
  const Nic nic = CurrentNic(context->device->name);
  const auto slot = std::ranges::find(nic.gids, static_cast<int>(index), &GidSlot::index);
  if (slot == nic.gids.end()) return ENODATA;
  *entry = {.gid_index = index, .port_num = port, .gid_type = IBV_GID_TYPE_IB};
  if (nic.kind == "roce") {
    entry->gid_type = slot->version == 2 ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1;
  }
  return ibv_query_gid(context, 1, slot->index, &entry->gid);
}

int ibv_query_pkey(ibv_context* context, uint8_t /*port*/, int index, __be16* key) {
  const Nic nic = CurrentNic(context->device->name);
  if (index >= PartitionSlots(nic)) return Breach("a partition index beyond the table", -1);
  *key = htobe16(std::cmp_less(index, nic.pkeys.size()) ? nic.pkeys[index] : 0);
  return 0;
}

int ibv_get_async_event(ibv_context* from, ibv_async_event* event) {
  if (!TakeSignal(from->async_fd)) return -1;
  const auto lock = Lock();
  last_event_context = static_cast<Context*>(from);
  *event = last_event_context->events.front();
  last_event_context->events.pop_front();
  ++last_event_context->unacknowledged;
  return 0;
}

void ibv_ack_async_event(ibv_async_event* /*event*/) {
  const auto lock = Lock();
  --last_event_context->unacknowledged;
}

ibv_pd* ibv_alloc_pd(ibv_context* context) {
  const auto lock = Lock();
  auto* domain = new Domain();
  domain->context = context;
  ++static_cast<Context*>(context)->children;
  return domain;
}

int ibv_dealloc_pd(ibv_pd* freed) {
  const auto lock = Lock();
  const auto* domain = static_cast<Domain*>(freed);
  if (!domain->regions.empty() || domain->queue_pairs != 0)
    return Breach("a domain in use was freed", EBUSY);
  --static_cast<Context*>(domain->context)->children;
  delete domain;
  return 0;
}

ibv_mr* ibv_reg_mr(ibv_pd* domain, void* start, size_t size, int access) {
  return Register(domain, {start, size}, access);
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* start, size_t size, uint64_t address,
                         unsigned access) {
  if (address != reinterpret_cast<uintptr_t>(start))
    Breach("a region at another address than its own");
  return Register(domain, {start, size}, static_cast<int>(access));
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* domain, uint64_t offset, size_t size, uint64_t address, int fd,
                          int access) {
  const std::optional<MemoryRange> range = MemoryRange::InDmaBuf(fd, offset, address, size);
  return range ? Register(domain, *range, access) : nullptr;
}

int ibv_dereg_mr(ibv_mr* region) {
  const auto lock = Lock();
  static_cast<Domain*>(region->pd)->regions.Remove(region->rkey);
  delete region;
  return 0;
}

const char* ibv_port_state_str(ibv_port_state state) {
  return state == IBV_PORT_ACTIVE ? "active" : "down";
}

const char* ibv_event_type_str(ibv_event_type type) {
  if (type == IBV_EVENT_DEVICE_FATAL) return "local catastrophic error";
  if (type == IBV_EVENT_LID_CHANGE) return "LID change";
  if (type == IBV_EVENT_PKEY_CHANGE) return "P_Key change";
  return type == IBV_EVENT_GID_CHANGE ? "GID table change" : "port error";
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace rdmad::doubles
