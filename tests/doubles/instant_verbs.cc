#include "tests/doubles/instant_verbs.h"

#include <infiniband/verbs.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <utility>
#include <vector>

// The header puts macros in front of these two.
#undef ibv_query_port
#undef ibv_reg_mr

namespace rdmad::doubles {
namespace {

constexpr size_t kMostQueues = 64;  // Beyond this, the device itself would allocate.

std::atomic<uint64_t> posted_requests = 0;
std::atomic<uint64_t> posted_bytes = 0;

// Only one thread at a time uses a channel and its queues.
struct InstantQueue : ibv_cq {
  std::vector<uint64_t> completed;
  bool armed = false;
};

struct InstantChannel : ibv_comp_channel {
  std::vector<ibv_cq*> events;  // At most one for each queue.
};

int CompleteAtOnce(ibv_qp* pair, ibv_send_wr* first, ibv_send_wr** rejected) {
  auto& queue = *static_cast<InstantQueue*>(pair->send_cq);
  InstantTotals posted;
  for (ibv_send_wr* request = first; request != nullptr; request = request->next) {
    if (std::cmp_equal(queue.completed.size(), queue.cqe)) {
      *rejected = request;
      return ENOMEM;
    }
    queue.completed.push_back(request->wr_id);
    ++posted.requests;
    posted.bytes += request->sg_list->length;
  }
  posted_requests += posted.requests;
  posted_bytes += posted.bytes;
  if (!std::exchange(queue.armed, false)) return 0;
  std::vector<ibv_cq*>& events = static_cast<InstantChannel*>(queue.channel)->events;
  if (std::ranges::count(events, &queue) > 0) return 0;
  events.push_back(&queue);
  eventfd_write(queue.channel->fd, 1);
  return 0;
}

int TakeCompleted(ibv_cq* cq, int room, ibv_wc* into) {
  std::vector<uint64_t>& completed = static_cast<InstantQueue*>(cq)->completed;
  const int count = std::min(room, static_cast<int>(completed.size()));
  std::transform(completed.begin(), completed.begin() + count, into,
                 [](uint64_t id) { return ibv_wc{.wr_id = id, .status = IBV_WC_SUCCESS}; });
  completed.erase(completed.begin(), completed.begin() + count);
  return count;
}

int Arm(ibv_cq* cq, int /*solicited_only*/) {
  static_cast<InstantQueue*>(cq)->armed = true;
  return 0;
}

template <typename T>
int Free(T* object) {
  delete object;
  return 0;
}

}  // namespace

InstantTotals PostedToInstantDevice() { return {posted_requests, posted_bytes}; }

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

ibv_device** ibv_get_device_list(int* count) {
  static ibv_device device = [] {
    ibv_device made = {.node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB};
    std::ranges::copy(kInstantDevice, made.name);
    return made;
  }();
  static std::array<ibv_device*, 2> list = {&device, nullptr};
  if (count != nullptr) *count = 1;
  return list.data();
}
void ibv_free_device_list(ibv_device** /*list*/) {}

ibv_context* ibv_open_device(ibv_device* device) {
  return new ibv_context{
      .device = device,
      .ops = {.poll_cq = TakeCompleted, .req_notify_cq = Arm, .post_send = CompleteAtOnce},
      .async_fd = eventfd(0, EFD_CLOEXEC)};
}
int ibv_close_device(ibv_context* context) {
  close(context->async_fd);
  return Free(context);
}

int ibv_query_device(ibv_context* /*context*/, ibv_device_attr* limits) {
  *limits = {.max_mr_size = UINT64_MAX,
             .max_qp_wr = 1 << 15,
             .max_cqe = 1 << 22,
             .max_mr = 1 << 24,
             .max_qp_rd_atom = 16,
             .max_qp_init_rd_atom = 16,
             .phys_port_cnt = 1};
  return 0;
}
int ibv_query_port(ibv_context* /*context*/, uint8_t /*port*/, _compat_ibv_port_attr* into) {
  *reinterpret_cast<ibv_port_attr*>(into) = {.state = IBV_PORT_ACTIVE,
                                             .active_mtu = IBV_MTU_4096,
                                             .gid_tbl_len = 1,
                                             .max_msg_sz = 1U << 30U,
                                             .pkey_tbl_len = 1,
                                             .lid = 1,
                                             .link_layer = IBV_LINK_LAYER_INFINIBAND};
  return 0;
}
int ibv_query_gid(ibv_context* /*context*/, uint8_t /*port*/, int /*index*/, ibv_gid* gid) {
  *gid = {.raw = {0xFE, 0x80}};
  gid->raw[15] = 1;
  return 0;
}

int ibv_query_pkey(ibv_context* /*context*/, uint8_t /*port*/, int /*index*/, __be16* key) {
  *key = 0xFFFF;
  return 0;
}

int ibv_get_async_event(ibv_context* /*context*/, ibv_async_event* /*event*/) {
  errno = EAGAIN;
  return -1;
}
void ibv_ack_async_event(ibv_async_event* /*event*/) {}

ibv_pd* ibv_alloc_pd(ibv_context* context) { return new ibv_pd{.context = context}; }
int ibv_dealloc_pd(ibv_pd* domain) { return Free(domain); }

ibv_mr* ibv_reg_mr(ibv_pd* domain, void* start, size_t length, int /*access*/) {
  return new ibv_mr{.pd = domain, .addr = start, .length = length};
}
int ibv_dereg_mr(ibv_mr* region) { return Free(region); }

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  auto* channel =
      new InstantChannel{{.context = context, .fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE)}};
  channel->events.reserve(kMostQueues);
  return channel;
}
int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  close(channel->fd);
  return Free(static_cast<InstantChannel*>(channel));
}

ibv_cq* ibv_create_cq(ibv_context* context, int entries, void* user, ibv_comp_channel* channel,
                      int /*vector*/) {
  auto* queue = new InstantQueue{
      {.context = context, .channel = channel, .cq_context = user, .cqe = entries}};
  queue->completed.reserve(static_cast<size_t>(entries));
  return queue;
}
int ibv_destroy_cq(ibv_cq* cq) {
  auto* channel = static_cast<InstantChannel*>(cq->channel);
  eventfd_t one = 0;
  if (channel != nullptr && std::erase(channel->events, cq) > 0) eventfd_read(channel->fd, &one);
  return Free(static_cast<InstantQueue*>(cq));
}

// A system call, as in the real library.
int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** user) {
  eventfd_t one = 0;
  if (eventfd_read(channel->fd, &one) != 0) return -1;
  std::vector<ibv_cq*>& events = static_cast<InstantChannel*>(channel)->events;
  *cq = events.front();
  *user = (*cq)->cq_context;
  events.erase(events.begin());
  return 0;
}
void ibv_ack_cq_events(ibv_cq* /*cq*/, unsigned /*count*/) {}

ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* shape) {
  return new ibv_qp{.context = domain->context, .pd = domain, .send_cq = shape->send_cq};
}
int ibv_modify_qp(ibv_qp* /*pair*/, ibv_qp_attr* /*wanted*/, int /*mask*/) { return 0; }
int ibv_destroy_qp(ibv_qp* pair) { return Free(pair); }

const char* ibv_wc_status_str(ibv_wc_status /*status*/) { return "success"; }
const char* ibv_event_type_str(ibv_event_type /*event*/) { return "no event"; }
const char* ibv_port_state_str(ibv_port_state /*state*/) { return "active"; }

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace rdmad::doubles
