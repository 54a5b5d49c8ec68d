// libibverbs: reads, from posting to completion, and the responder that answers them.

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "tests/doubles/verbs.h"

namespace rdmad::doubles {
namespace {

// Hardware takes longer, but a probe's own deadline is then what ends it, and tests stay short.
constexpr std::chrono::milliseconds kRetryTime(1500);

// What a requester learns from the answer's packets. It follows the bytes of every answer.
struct Responder {
  uint32_t qp_number;
  int partition_key;
  int traffic_class;
  int service_level;
  int read_depth;
};

Responder TakeResponder(Answer& answer) {
  Responder responder = {};
  const size_t size = answer.bytes.size() - sizeof(responder);
  std::memcpy(&responder, &answer.bytes[size], sizeof(responder));
  answer.bytes.resize(size);
  return responder;
}

Answer ReadFor(const QueuePair& pair, const Packet& packet) {
  const int mtu = MtuBytes(pair.attributes.path_mtu);
  if (mtu != packet.mtu && std::cmp_greater(packet.size_bytes, std::min(mtu, packet.mtu))) {
    return {Verdict::kBadRequest};
  }
  if ((pair.attributes.qp_access_flags & IBV_ACCESS_REMOTE_READ) == 0) return {Verdict::kBadKey};
  return static_cast<Domain*>(pair.pd)->regions.Read(packet);
}

// A queue pair holds a slot of the table, and so follows a change to what is in it.
int PartitionKeyOf(const QueuePair& pair, const Nic& nic) {
  const size_t slot = pair.attributes.pkey_index;
  return slot < nic.pkeys.size() ? nic.pkeys[slot] : 0;
}

bool SharePartition(unsigned key, unsigned other) {
  constexpr unsigned kFullMember = 0x8000;
  const unsigned partition = key & ~kFullMember;
  return partition != 0 && partition == (other & ~kFullMember) &&
         ((key | other) & kFullMember) != 0;
}

bool Carries(const Nic& nic, int service_level) {
  return nic.service_levels.empty() || std::ranges::count(nic.service_levels, service_level) > 0;
}

// Without the lock. All of a NIC's queue pairs share its speed.
Answer Exchange(const QueuePair& pair, const Nic& nic, const PostedRead& read) {
  Packet packet = Packet::From(nic, pair.qp_num);
  packet.roce_version = pair.roce_version;
  packet.mtu = MtuBytes(pair.attributes.path_mtu);
  packet.to_ip = std::to_array(pair.attributes.ah_attr.grh.dgid.raw);
  packet.to_lid = pair.attributes.ah_attr.dlid;
  packet.key = read.request.wr.rdma.rkey;
  packet.address = read.request.wr.rdma.remote_addr;
  packet.size_bytes = read.target.length;
  std::unique_lock link(static_cast<Context*>(pair.context)->link, std::defer_lock);
  if (nic.bytes_per_second != 0) link.lock();
  return Send(nic, StationOf(pair.attributes.dest_qp_num), packet);
}

// What the fabric and the responder make of a read, besides its address and its key.
Verdict Judge(const QueuePair& pair, const Nic& nic, Answer& answer) {
  if (answer.verdict == Verdict::kSilence) return Verdict::kSilence;
  const Responder responder = TakeResponder(answer);
  if (responder.qp_number != pair.attributes.dest_qp_num ||
      !SharePartition(PartitionKeyOf(pair, nic), responder.partition_key) ||
      !Carries(nic, pair.attributes.ah_attr.sl) || !Carries(nic, responder.service_level)) {
    return Verdict::kSilence;
  }
  const int on_the_wire =
      std::min<int>(static_cast<int>(pair.posted.size()), pair.attributes.max_rd_atomic);
  if (on_the_wire > responder.read_depth) return Verdict::kBadRequest;
  // A switch goes by the upper six bits. Only a burst overflows it, and the read is then repeated.
  if (nic.lossless_class >= 0 && responder.traffic_class / 4 != nic.lossless_class / 4 &&
      on_the_wire > 1) {
    Note("lost " + nic.name);
  }
  return answer.verdict;
}

bool MayFill(const QueuePair& pair, const ibv_sge& target) {
  auto* start = reinterpret_cast<void*>(target.addr);  // NOLINT(performance-no-int-to-ptr)
  return static_cast<Domain*>(pair.pd)->regions.MayWrite(~target.lkey, start, target.length);
}

ibv_wc_status Execute(QueuePair& pair, const PostedRead& read, std::unique_lock<std::mutex>& lock) {
  if (pair.state == IBV_QPS_ERR) return IBV_WC_WR_FLUSH_ERR;
  lock.unlock();
  const Nic nic = CurrentNic(pair.nic);
  Answer answer = Exchange(pair, nic, read);
  lock.lock();
  const Verdict verdict = Judge(pair, nic, answer);
  if (verdict == Verdict::kSilence) {
    pair.changed.wait_for(lock, kRetryTime, [&] { return pair.destroyed; });
    return IBV_WC_RETRY_EXC_ERR;
  }
  if (verdict == Verdict::kBadKey) return IBV_WC_REM_ACCESS_ERR;
  if (verdict == Verdict::kBadRequest) return IBV_WC_REM_INV_REQ_ERR;
  if (!MayFill(pair, read.target)) {
    Breach("a read's target was deregistered under it");
    return IBV_WC_LOC_PROT_ERR;
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  if (!Regions::Write(nic, reinterpret_cast<void*>(read.target.addr), std::move(answer.bytes))) {
    return IBV_WC_LOC_PROT_ERR;
  }
  Note("read " + nic.name + " " + std::to_string(read.target.length) + " " +
       std::to_string(pair.attributes.ah_attr.grh.flow_label));
  return IBV_WC_SUCCESS;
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

// The thread that a queue pair has for as long as reads are posted to it.
void WorkThrough(QueuePair& pair) {
  auto lock = Lock();
  for (; !pair.posted.empty() && !pair.destroyed; pair.posted.pop_front()) {
    const PostedRead read = pair.posted.front();
    Complete(pair, read.request.wr_id, Execute(pair, read, lock));
  }
  pair.busy = false;
  pair.changed.notify_all();
}

}  // namespace

Answer Respond(const Context& context, const Packet& packet) {
  const Nic nic = CurrentNic(context.nic);
  const auto is_addressed = [&](const GidSlot& slot) {
    return ParseIp(slot.ip) == packet.to_ip && slot.version == packet.roce_version;
  };
  const bool addressed =
      nic.kind == "roce" ? std::ranges::any_of(nic.gids, is_addressed) : packet.to_lid == nic.lid;
  const auto lock = Lock();
  const auto found = context.pairs_by_peer.find(packet.station);
  if (found == context.pairs_by_peer.end() || !Reaches(packet, nic)) return {};
  const QueuePair& pair = *found->second;
  if (!addressed && !pair.through_cm) return {};
  Answer answer = ReadFor(pair, packet);
  const Responder responder = {pair.qp_num, PartitionKeyOf(pair, nic),
                               pair.attributes.ah_attr.grh.traffic_class,
                               pair.attributes.ah_attr.sl, pair.attributes.max_dest_rd_atomic};
  answer.bytes.append(reinterpret_cast<const char*>(&responder), sizeof(responder));
  return answer;
}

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
    pair.posted.push_back({*request, *request->sg_list});
    if (!std::exchange(pair.busy, true)) std::thread(WorkThrough, std::ref(pair)).detach();
  }
  return 0;
}

}  // namespace rdmad::doubles
