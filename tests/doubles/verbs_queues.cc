// libibverbs: completion queues, queue pairs and reads.

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "tests/doubles/verbs.h"

namespace rdmad::doubles {
namespace {

constexpr uint64_t kQueueBytes = 128 * 1024;  // What a completion queue pins.

// Hardware takes longer, but a probe's own deadline is then what ends it, and tests stay short.
constexpr std::chrono::milliseconds kRetryTime(1500);

constexpr int kInitMask = IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
constexpr int kRtrMask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                         IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
constexpr int kRtsMask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT |
                         IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;

int MtuBytes(ibv_mtu mtu) { return 128 << mtu; }
Ip DestinationOf(const ibv_qp_attr& attributes) {
  return std::to_array(attributes.ah_attr.grh.dgid.raw);
}

// What the kernel does on the way to RTR.
int ResolvePath(QueuePair& pair, const Nic& nic, const ibv_qp_attr& wanted) {
  if (MtuBytes(wanted.path_mtu) > nic.mtu) return Breach("a path MTU above the port's", EINVAL);
  if (wanted.max_dest_rd_atomic > kMaxReadDepth) return Breach("too deep a responder", EINVAL);
  if (nic.kind != "roce") return 0;
  if (wanted.ah_attr.is_global == 0) return Breach("RoCE with no global header", EINVAL);
  const auto source = std::ranges::find(nic.gids, wanted.ah_attr.grh.sgid_index, &GidSlot::index);
  if (source == nic.gids.end()) return ENODATA;
  if (!source->ours) return ENODEV;
  const Ip destination = DestinationOf(wanted);
  if (IsIpv4(ParseIp(source->ip)) != IsIpv4(destination)) return EINVAL;
  pair.roce_version = source->version;
  if ((source->version == 1 && destination[0] == 0xFE) || AnswersArp(nic, destination)) return 0;
  if (!IsIpv4(destination)) return ENETUNREACH;
  std::this_thread::sleep_for(std::chrono::seconds(1));
  return ETIMEDOUT;
}

Answer Serve(const QueuePair& pair, const Packet& packet) {
  const Nic nic = CurrentNic(pair.nic);
  const auto is_addressed = [&](const GidSlot& slot) {
    return ParseIp(slot.ip) == packet.to_ip && slot.version == packet.roce_version;
  };
  const bool addressed =
      pair.through_cm ||
      (nic.kind == "roce" ? std::ranges::any_of(nic.gids, is_addressed) : packet.to_lid == nic.lid);
  const auto lock = Lock();
  if (!Reaches(packet, nic) || !addressed || pair.state < IBV_QPS_RTR ||
      pair.attributes.dest_qp_num != packet.station) {
    return {};
  }
  const int mtu = MtuBytes(pair.attributes.path_mtu);
  if (mtu != packet.mtu && std::cmp_greater(packet.size_bytes, std::min(mtu, packet.mtu))) {
    return {Verdict::kBadRequest};
  }
  if ((pair.attributes.qp_access_flags & IBV_ACCESS_REMOTE_READ) == 0) return {Verdict::kBadKey};
  return static_cast<Domain*>(pair.pd)->regions.Read(packet);
}

void Complete(QueuePair& pair, uint64_t id, ibv_wc_status status) {
  if (status != IBV_WC_SUCCESS) pair.state = IBV_QPS_ERR;
  auto& queue = *static_cast<CompletionQueue*>(pair.send_cq);
  queue.completions.push_back(
      {.wr_id = id, .status = status, .vendor_err = status == IBV_WC_RETRY_EXC_ERR ? 129U : 0U});
  if (!std::exchange(queue.armed, false)) return;
  static_cast<CompletionChannel*>(queue.channel)->events.push_back(&queue);
  Signal(queue.channel->fd);
}

bool MayFill(const QueuePair& pair, const ibv_sge& target) {
  auto* start = reinterpret_cast<void*>(target.addr);  // NOLINT(performance-no-int-to-ptr)
  return static_cast<Domain*>(pair.pd)->regions.MayWrite(~target.lkey, start, target.length);
}

void Execute(QueuePair& pair, Engine& engine, const ibv_send_wr& request, const ibv_sge& target) {
  if (const auto lock = Lock(); pair.state == IBV_QPS_ERR)
    return Complete(pair, request.wr_id, IBV_WC_WR_FLUSH_ERR);
  const Nic nic = CurrentNic(pair.nic);
  Packet packet = Packet::From(nic, pair.qp_num);
  packet.roce_version = pair.roce_version;
  packet.mtu = MtuBytes(pair.attributes.path_mtu);
  packet.to_ip = DestinationOf(pair.attributes);
  packet.to_lid = pair.attributes.ah_attr.dlid;
  packet.key = request.wr.rdma.rkey;
  packet.address = request.wr.rdma.remote_addr;
  packet.size_bytes = target.length;
  const Answer answer = Send(nic, pair.attributes.dest_qp_num, packet);
  if (answer.verdict == Verdict::kSilence && !engine.Sleep(kRetryTime)) return;

  const auto lock = Lock();
  if (answer.verdict == Verdict::kSilence)
    return Complete(pair, request.wr_id, IBV_WC_RETRY_EXC_ERR);
  if (answer.verdict == Verdict::kBadKey)
    return Complete(pair, request.wr_id, IBV_WC_REM_ACCESS_ERR);
  if (answer.verdict == Verdict::kBadRequest)
    return Complete(pair, request.wr_id, IBV_WC_REM_INV_REQ_ERR);
  if (!MayFill(pair, target)) {
    Breach("a read's target was deregistered under it");
    return Complete(pair, request.wr_id, IBV_WC_LOC_PROT_ERR);
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  if (!Regions::Write(nic, reinterpret_cast<void*>(target.addr), answer.bytes)) {
    return Complete(pair, request.wr_id, IBV_WC_LOC_PROT_ERR);
  }
  Note("read " + nic.name + " " + std::to_string(target.length) + " " +
       std::to_string(pair.attributes.ah_attr.grh.flow_label));
  Complete(pair, request.wr_id, IBV_WC_SUCCESS);
}

}  // namespace

int PostSend(ibv_qp* qp, ibv_send_wr* first, ibv_send_wr** rejected) {
  auto& pair = *static_cast<QueuePair*>(qp);
  const uint64_t max_message = CurrentNic(pair.nic).max_message;
  const auto lock = Lock();
  for (ibv_send_wr* request = first; request != nullptr; request = request->next) {
    *rejected = request;
    if (pair.state < IBV_QPS_RTS) return Breach("a post before RTS", EINVAL);
    if (request->opcode != IBV_WR_RDMA_READ || request->num_sge != 1 ||
        request->send_flags != IBV_SEND_SIGNALED) {
      return Breach("a request outside the portable subset", EINVAL);
    }
    if (request->sg_list->length > max_message) return Breach("a read beyond max_msg_sz", EINVAL);
    if (!MayFill(pair, *request->sg_list)) return Breach("a read into unregistered memory", EINVAL);
    auto& queue = *static_cast<CompletionQueue*>(pair.send_cq);
    if (++queue.outstanding > std::min(pair.depth, queue.cqe))
      return Breach("a queue overran", ENOMEM);
    pair.engine->Post([&pair, &engine = *pair.engine, copy = *request, target = *request->sg_list] {
      Execute(pair, engine, copy, target);
    });
  }
  return 0;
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

ibv_cq* ibv_create_cq(ibv_context* context, int entries, void* /*user*/, ibv_comp_channel* channel,
                      int /*vector*/) {
  const auto lock = Lock();
  errno = ENOMEM;
  if (!TryToPin(kQueueBytes)) return nullptr;
  if (channel->context != context)
    Breach("a completion queue and its channel have different contexts");
  ++channel->refcnt;
  return new CompletionQueue{{.context = context, .channel = channel, .cqe = entries}};
}

int ibv_destroy_cq(ibv_cq* cq) {
  const auto lock = Lock();
  const auto* queue = static_cast<CompletionQueue*>(cq);
  if (queue->queue_pairs != 0) return Breach("a completion queue in use was destroyed", EBUSY);
  if (queue->unacknowledged != 0) Breach("a completion event was never acknowledged");
  --queue->channel->refcnt;
  Unpin(kQueueBytes);
  delete queue;
  return 0;
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** /*user*/) {
  if (!TakeSignal(channel->fd)) return -1;
  const auto lock = Lock();
  auto& events = static_cast<CompletionChannel*>(channel)->events;
  *cq = events.front();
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
      shape->cap.max_send_wr > 64 || shape->cap.max_send_sge != 1 ||
      shape->send_cq->context != domain->context) {
    errno = Breach("a queue pair outside the portable subset, or the device's limits", EINVAL);
  }
  if (errno != 0) return nullptr;
  auto* pair = new QueuePair{{.context = domain->context, .pd = domain, .send_cq = shape->send_cq},
                             nic.name,
                             static_cast<int>(shape->cap.max_send_wr)};
  pair->station =
      std::make_unique<Station>([pair](const Packet& packet) { return Serve(*pair, packet); });
  pair->engine = std::make_unique<Engine>(/*in_order=*/true);
  const auto lock = Lock();
  pair->qp_num = pair->station->number();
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
  if (wanted->qp_state == IBV_QPS_RTR) {
    if (const int error = ResolvePath(pair, nic, *wanted); error != 0) return error;
  }
  if (wanted->qp_state == IBV_QPS_RTS &&
      (wanted->max_rd_atomic > kMaxReadDepth || wanted->timeout == 0)) {
    return Breach("too deep an initiator, or one that would wait for ever", EINVAL);
  }
  const auto lock = Lock();
  const unsigned access =
      pair.state == IBV_QPS_RESET ? wanted->qp_access_flags : pair.attributes.qp_access_flags;
  if (wanted->qp_state == IBV_QPS_RTR) pair.attributes = *wanted;
  pair.attributes.qp_access_flags = access;
  pair.state = wanted->qp_state;
  return 0;
}

int ibv_destroy_qp(ibv_qp* qp) {
  const std::unique_ptr<QueuePair> pair(static_cast<QueuePair*>(qp));
  pair->engine.reset();
  pair->station.reset();
  const auto lock = Lock();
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
