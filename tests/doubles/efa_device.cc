// EFA: devices, memory, address handles, and the counter in sysfs.

#include <dlfcn.h>
#include <infiniband/efadv.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <fstream>

#include "tests/doubles/efa.h"
#include "tests/doubles/registration.h"

#undef ibv_query_port
#undef ibv_reg_mr

namespace rdmad::doubles::efa {
namespace {

constexpr uint32_t kAmazon = 0x1D0F;
constexpr uint32_t kCanWrite = 1U << 3U;  // Older headers lack EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE.

// The kernel keeps a counter's value for 10 ms, which is this long where it has 100 ticks a second.
constexpr std::chrono::milliseconds kCounterLifespan(20);

Device& FindDevice(const Nic& nic) {
  static auto* devices = new std::map<std::string, Device>();
  const auto [entry, is_new] = devices->try_emplace(nic.name);
  Device& device = entry->second;
  if (!is_new) return device;
  nic.name.copy(device.name, sizeof(device.name) - 1);
  (CurrentProfile()->folder + "/sys/class/infiniband/" + nic.name)
      .copy(device.ibdev_path, sizeof(device.ibdev_path) - 1);
  device.node_type = IBV_NODE_UNSPECIFIED;
  device.transport_type = IBV_TRANSPORT_UNSPECIFIED;
  device.gid = ParseIp(nic.gids.at(0).ip);
  return device;
}

ibv_mr* Register(ibv_pd* domain, const MemoryRange& range, unsigned access) {
  const Nic nic = CurrentNic(domain->context->device->name);
  errno = EOPNOTSUPP;
  if ((access & IBV_ACCESS_REMOTE_WRITE) != 0 && !nic.native_write) return nullptr;
  if ((access & IBV_ACCESS_REMOTE_READ) != 0 && !nic.native_read) return nullptr;
  return AddRegion(domain, static_cast<Domain*>(domain)->regions, range,
                   (access & IBV_ACCESS_REMOTE_READ) != 0, (access & IBV_ACCESS_LOCAL_WRITE) != 0);
}

// The file holds what the kernel last fetched from the device.
void RefreshCounter(const std::filesystem::path& file) {
  const Nic nic =
      CurrentNic(file.parent_path().parent_path().parent_path().parent_path().filename());
  const auto lock = Lock();
  Device& device = FindDevice(nic);
  if (Clock::now() - device.counter_read_at <= kCounterLifespan) return;
  device.counter_read_at = Clock::now();
  std::fstream(file, std::ios::in | std::ios::out) << CountReadBytes(device.gid, 0) << '\n';
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

FILE* fopen64(const char* path, const char* mode) {
  if (std::string_view(mode) == "r" && std::string_view(path).ends_with("/rdma_read_bytes")) {
    RefreshCounter(path);
  }
  return reinterpret_cast<decltype(&fopen64)>(dlsym(RTLD_NEXT, "fopen64"))(path, mode);
}

// Debian's libstdc++ opens a file with fopen64, and the wheel's with this.
FILE* fopen(const char* path, const char* mode) { return fopen64(path, mode); }

ibv_device** ibv_get_device_list(int* count) {
  const auto profile = CurrentProfile();
  auto* list = new ibv_device*[profile->nics.size() + 1]();
  int listed = 0;
  const auto lock = Lock();
  for (const Nic& nic : profile->nics) {
    if (nic.kind == "efa" && nic.node != "missing" && nic.provider == "present") {
      list[listed++] = &FindDevice(nic);
    }
  }
  if (count != nullptr) *count = listed;
  return list;
}

void ibv_free_device_list(ibv_device** list) { delete[] list; }

const char* ibv_get_device_name(ibv_device* device) { return device->name; }

// As before Linux 5.13, so that the provider aborts at a fork.
ibv_fork_status ibv_is_fork_initialized() { return IBV_FORK_DISABLED; }

ibv_context* ibv_open_device(ibv_device* device) {
  const bool present = CurrentNic(device->name).node == "present";
  errno = EACCES;
  if (!present) return nullptr;
  return new ibv_context{.device = device,
                         .ops = {.post_send = PostSend, .post_recv = PostReceive}};
}

int ibv_close_device(ibv_context* context) {
  delete context;
  return 0;
}

int ibv_query_device(ibv_context* context, ibv_device_attr* limits) {
  const Nic nic = CurrentNic(context->device->name);
  *limits = {.max_mr_size = nic.max_mr_size,
             .vendor_id = kAmazon,
             .vendor_part_id = static_cast<uint32_t>(nic.device_id),
             .max_qp = nic.max_qp,
             .max_qp_wr = kSendDepth,
             .max_sge = 2,
             .max_sge_rd = 1,
             .max_cq = 2 * nic.max_qp,
             .max_cqe = 1 << 20,
             .max_mr = nic.max_mr,
             .max_pd = nic.max_qp,
             .phys_port_cnt = 1};
  return 0;
}

int efadv_query_device(ibv_context* context, efadv_device_attr* limits, uint32_t /*size*/) {
  const Nic nic = CurrentNic(context->device->name);
  *limits = {.max_sq_wr = kSendDepth,
             .max_rq_wr = kReceiveDepth,
             .max_sq_sge = 2,
             .max_rq_sge = 3,
             .inline_buf_size = 32,
             .device_caps = EFADV_DEVICE_ATTR_CAPS_RNR_RETRY | EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID};
  if (!nic.native_read) return 0;
  limits->device_caps |= EFADV_DEVICE_ATTR_CAPS_RDMA_READ | (nic.native_write ? kCanWrite : 0);
  limits->max_rdma_size = static_cast<uint32_t>(nic.max_message);
  return 0;
}

int ibv_query_port(ibv_context* /*context*/, uint8_t /*port*/, _compat_ibv_port_attr* out) {
  auto& attributes = *reinterpret_cast<ibv_port_attr*>(out);
  attributes.state = IBV_PORT_ACTIVE;
  attributes.max_mtu = attributes.active_mtu = IBV_MTU_4096;
  attributes.gid_tbl_len = 1;
  attributes.max_msg_sz = kMessageBytes;
  attributes.link_layer = IBV_LINK_LAYER_UNSPECIFIED;
  return 0;
}

int ibv_query_gid(ibv_context* context, uint8_t /*port*/, int /*index*/, ibv_gid* gid) {
  std::ranges::copy(DeviceOf(context).gid, gid->raw);
  return 0;
}

ibv_pd* ibv_alloc_pd(ibv_context* context) { return new Domain{{context}}; }

int ibv_dealloc_pd(ibv_pd* freed) {
  const auto lock = Lock();
  const auto* domain = static_cast<Domain*>(freed);
  if (!domain->regions.empty() || domain->children != 0) return EBUSY;
  delete domain;
  return 0;
}

ibv_mr* ibv_reg_mr(ibv_pd* domain, void* start, size_t size, int access) {
  return Register(domain, {start, size}, access);
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* start, size_t size, uint64_t /*start again*/,
                         unsigned access) {
  return Register(domain, {start, size}, access);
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

ibv_ah* ibv_create_ah(ibv_pd* domain, ibv_ah_attr* attributes) {
  Ip gid = {};
  std::ranges::copy(attributes->grh.dgid.raw, gid.begin());
  if (!std::filesystem::exists(CurrentProfile()->wire + "/address-" + FormatIp(gid))) {
    errno = EINVAL;
    return nullptr;
  }
  const auto lock = Lock();
  Device& device = DeviceOf(domain->context);
  Device::Route& route = device.routes[gid];
  route.number = (gid[14] * 256) + gid[15];
  if (route.handles++ == 0) Note(std::string("address_handle ") + device.name + " 1");
  ++static_cast<Domain*>(domain)->children;
  return new AddressHandle{{domain->context, domain, route.number}, gid};
}

int efadv_query_ah(ibv_ah* handle, efadv_ah_attr* attributes, uint32_t /*size*/) {
  *attributes = {.ahn = static_cast<uint16_t>(handle->handle)};
  return 0;
}

int ibv_destroy_ah(ibv_ah* destroyed) {
  const auto lock = Lock();
  const std::unique_ptr<AddressHandle> handle(static_cast<AddressHandle*>(destroyed));
  Device& device = DeviceOf(handle->context);
  --static_cast<Domain*>(handle->pd)->children;
  if (--device.routes.at(handle->gid).handles > 0) return 0;
  device.routes.erase(handle->gid);
  device.answered.erase(handle->gid);
  Note(std::string("address_handle ") + device.name + " -1");
  return 0;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace rdmad::doubles::efa
