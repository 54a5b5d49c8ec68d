// libibverbs: completion queues and queue pairs.

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "tests/doubles/verbs.h"

namespace rdmad::doubles {
namespace {

constexpr uint64_t kQueueBytes = 128 * 1024;  // What a completion queue pins.

constexpr int kInitMask = IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
constexpr int kRtrMask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                         IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
constexpr int kRtsMask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT |
                         IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;

// What the kernel does on the way to RTR.
int ResolvePath(QueuePair& pair, const Nic& nic, const ibv_qp_attr& wanted) {
  if (MtuBytes(wanted.path_mtu) > nic.mtu) return Breach("a path MTU above the port's", EINVAL);
  if (wanted.max_dest_rd_atomic > nic.read_depth) return Breach("too deep a responder", EINVAL);
  if (wanted.ah_attr.sl > 15) return Breach("a service level of more than four bits", EINVAL);
  if (nic.kind != "roce") return 0;
  if (wanted.ah_attr.is_global == 0) return Breach("RoCE with no global header", EINVAL);
  const auto source = std::ranges::find(nic.gids, wanted.ah_attr.grh.sgid_index, &GidSlot::index);
  if (source == nic.gids.end()) return ENODATA;
  if (!source->ours) return ENODEV;
  const Ip destination = std::to_array(wanted.ah_attr.grh.dgid.raw);
  if (IsIpv4(ParseIp(source->ip)) != IsIpv4(destination)) return EINVAL;
  pair.roce_version = source->version;
  if ((source->version == 1 && destination[0] == 0xFE) || AnswersArp(nic, destination)) return 0;
  if (!IsIpv4(destination)) return ENETUNREACH;
  std::this_thread::sleep_for(std::chrono::seconds(1));
  return ETIMEDOUT;
}

}  // namespace

void MakeReadyToReceive(QueuePair& pair, const ibv_qp_attr& attributes) {
  pair.attributes = attributes;
  static_cast<Context*>(pair.context)->pairs_by_peer[attributes.dest_qp_num] = &pair;
  Note("path " + pair.nic + " " + std::to_string(attributes.ah_attr.grh.traffic_class) + " " +
       std::to_string(attributes.ah_attr.sl) + " " + std::to_string(attributes.pkey_index));
}

int PollCompletions(ibv_cq* cq, int room, ibv_wc* into) {
  const auto lock = Lock();
  auto& queue = *static_cast<CompletionQueue*>(cq);
  int count = 0;
  for (; count < room && !queue.completions.empty(); queue.completions.pop_front()) {
    into[count++] = queue.completions.front();
  }
  queue.outstanding -= count;
  return count;
}

int RequestNotification(ibv_cq* cq, int /*solicited_only*/) {
  const auto lock = Lock();
  if (cq->channel == nullptr) return Breach("a queue with no channel was armed", EINVAL);
  static_cast<CompletionQueue*>(cq)->armed = true;
  return 0;
}

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  const auto lock = Lock();
  ++static_cast<Context*>(context)->children;
  return new CompletionChannel{{.context = context, .fd = NewEventCounter()}};
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  const auto lock = Lock();
  if (channel->refcnt != 0) return Breach("a completion channel in use was destroyed", EBUSY);
  --static_cast<Context*>(channel->context)->children;
  close(channel->fd);
  delete static_cast<CompletionChannel*>(channel);
  return 0;
}

ibv_cq* ibv_create_cq(ibv_context* context, int entries, void* user, ibv_comp_channel* channel,
                      int /*vector*/) {
  const auto lock = Lock();
  errno = ENOMEM;
  if (!TryToPin(kQueueBytes)) return nullptr;
  if (channel != nullptr && channel->context != context)
    Breach("a completion queue and its channel have different contexts");
  if (channel != nullptr) ++channel->refcnt;
  ++static_cast<Context*>(context)->children;
  Note("create_cq " + static_cast<Context*>(context)->nic);
  return new CompletionQueue{
      {.context = context, .channel = channel, .cq_context = user, .cqe = entries}};
}

int ibv_destroy_cq(ibv_cq* cq) {
  const auto lock = Lock();
  const auto* queue = static_cast<CompletionQueue*>(cq);
  if (queue->queue_pairs != 0) return Breach("a completion queue in use was destroyed", EBUSY);
  if (queue->unacknowledged != 0) Breach("a completion event was never acknowledged");
  if (auto* channel = static_cast<CompletionChannel*>(queue->channel)) {
    --channel->refcnt;
    // The kernel takes back the events that nobody has read.
    for (size_t left = std::erase(channel->events, cq); left > 0; --left) TakeSignal(channel->fd);
  }
  --static_cast<Context*>(queue->context)->children;
  Unpin(kQueueBytes);
  delete queue;
  return 0;
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** user) {
  const auto lock = Lock();
  if (!TakeSignal(channel->fd)) return -1;
  auto& events = static_cast<CompletionChannel*>(channel)->events;
  *cq = events.front();
  *user = (*cq)->cq_context;
  events.pop_front();
  ++static_cast<CompletionQueue*>(*cq)->unacknowledged;
  return 0;
}

void ibv_ack_cq_events(ibv_cq* cq, unsigned count) {
  const auto lock = Lock();
  static_cast<CompletionQueue*>(cq)->unacknowledged -= static_cast<int>(count);
}

ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* shape) {
  const Nic nic = CurrentNic(domain->context->device->name);
  errno = 0;
  if (nic.kind == "efa") errno = Breach("EFA was asked for an RC queue pair", EOPNOTSUPP);
  if (shape->qp_type != IBV_QPT_RC || shape->srq != nullptr || shape->cap.max_recv_wr == 0 ||
      std::cmp_greater(shape->cap.max_send_wr, nic.max_requests) || shape->cap.max_send_sge != 1 ||
      shape->send_cq->context != domain->context) {
    errno = Breach("a queue pair outside the portable subset, or the device's limits", EINVAL);
  }
  if (shape->sq_sig_all != 0) errno = Breach("the CPU may copy small reads into a GPU", EINVAL);
  if (errno != 0) return nullptr;
  auto* pair = new QueuePair{{.context = domain->context, .pd = domain, .send_cq = shape->send_cq},
                             nic.name,
                             static_cast<int>(shape->cap.max_send_wr)};
  auto& context = *static_cast<Context*>(domain->context);
  const auto lock = Lock();
  if (context.station == nullptr) {
    context.station = std::make_unique<Station>(std::bind_front(Respond, std::cref(context)));
  }
  pair->qp_num = (context.station->number() << kSerialBits) | ++context.pairs_made;
  ++static_cast<Domain*>(domain)->queue_pairs;
  ++static_cast<CompletionQueue*>(shape->send_cq)->queue_pairs;
  Note("create_qp " + nic.name);
  return pair;
}

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* wanted, int mask) {
  auto& pair = *static_cast<QueuePair*>(qp);
  const Nic nic = CurrentNic(pair.nic);
  if (nic.kind == "iwarp") return Breach("an iWARP queue pair was connected by hand", EINVAL);
  const std::array masks = {kInitMask, kRtrMask, kRtsMask};
  if (pair.state >= IBV_QPS_RTS || wanted->qp_state != pair.state + 1 ||
      mask != masks.at(pair.state)) {
    return Breach("a transition other than INIT, RTR, RTS with the least attributes", EINVAL);
  }
  if (wanted->qp_state == IBV_QPS_INIT && wanted->pkey_index >= PartitionSlots(nic)) {
    return Breach("a partition index beyond the table", EINVAL);
  }
  if (wanted->qp_state == IBV_QPS_RTR) {
    if (const int error = ResolvePath(pair, nic, *wanted); error != 0) return error;
  }
  if (wanted->qp_state == IBV_QPS_RTS &&
      (wanted->max_rd_atomic > nic.read_depth || wanted->timeout == 0)) {
    return Breach("too deep an initiator, or one that would wait for ever", EINVAL);
  }
  const auto lock = Lock();
  if (wanted->qp_state == IBV_QPS_INIT) pair.attributes = *wanted;
  if (wanted->qp_state == IBV_QPS_RTR) {
    ibv_qp_attr all = *wanted;
    all.qp_access_flags = pair.attributes.qp_access_flags;
    all.pkey_index = pair.attributes.pkey_index;
    MakeReadyToReceive(pair, all);
  }
  if (wanted->qp_state == IBV_QPS_RTS) pair.attributes.max_rd_atomic = wanted->max_rd_atomic;
  pair.state = wanted->qp_state;
  return 0;
}

int ibv_destroy_qp(ibv_qp* qp) {
  const std::unique_ptr<QueuePair> pair(static_cast<QueuePair*>(qp));
  auto lock = Lock();
  pair->destroyed = true;
  pair->changed.notify_all();
  pair->changed.wait(lock, [&] { return !pair->busy; });
  auto& by_peer = static_cast<Context*>(pair->context)->pairs_by_peer;
  const auto entry = by_peer.find(pair->attributes.dest_qp_num);
  if (entry != by_peer.end() && entry->second == qp) by_peer.erase(entry);
  --static_cast<Domain*>(pair->pd)->queue_pairs;
  --static_cast<CompletionQueue*>(pair->send_cq)->queue_pairs;
  Note("destroy_qp " + pair->nic);
  return 0;
}

const char* ibv_wc_status_str(ibv_wc_status status) {
  if (status == IBV_WC_RETRY_EXC_ERR) return "transport retry counter exceeded";
  return status == IBV_WC_REM_ACCESS_ERR ? "remote access error" : "another error";
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace rdmad::doubles
