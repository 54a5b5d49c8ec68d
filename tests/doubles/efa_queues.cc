// EFA: SRD queue pairs, with datagrams and RDMA reads.

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <span>

#include "tests/doubles/efa.h"
#include "tests/doubles/efa_completions.h"

namespace rdmad::doubles::efa {
namespace {

constexpr size_t kLargerThanAProbe = 40'000;

struct Work {
  uint64_t id = 0;
  bool is_read = false;
  uint32_t remote_key = 0;
  uint64_t remote_address = 0;
  ibv_sge local = {};  // Where a read or a datagram lands.
  std::string bytes;   // What is sent.
  Place to;
  uint32_t queue_key = 0;
};

struct QueuePair : ibv_qp_ex {
  Device& device() const { return DeviceOf(qp_base.context); }
  Regions& regions() const { return static_cast<Domain*>(qp_base.pd)->regions; }

  Place place;
  uint32_t queue_key = 0;
  ibv_qp_cap limits = {};
  uint32_t in_flight = 0;
  std::vector<Work> batch;  // Between ibv_wr_start and ibv_wr_complete.
  std::deque<Work> receives;
};

std::map<Place, std::shared_ptr<QueuePair>>& QueuePairs() {
  static auto* pairs = new std::map<Place, std::shared_ptr<QueuePair>>();
  return *pairs;
}

QueuePair& PairOf(ibv_qp_ex* qp) { return *static_cast<QueuePair*>(qp); }
QueuePair& PairOf(ibv_qp* qp) { return PairOf(reinterpret_cast<ibv_qp_ex*>(qp)); }

char* BytesOf(const ibv_sge& piece) {
  return reinterpret_cast<char*>(piece.addr);  // NOLINT(performance-no-int-to-ptr)
}

Outcome Land(const QueuePair& pair, const Nic& nic, const ibv_sge& target, std::string bytes) {
  if (!pair.regions().MayWrite(target.lkey, BytesOf(target), bytes.size())) {
    Breach("the device was to write to memory that is not registered for it");
    return Outcome::kBadLocalKey;
  }
  if (nic.corrupt && bytes.size() > kLargerThanAProbe) bytes[kLargerThanAProbe] ^= 1;
  return Regions::Write(nic, BytesOf(target), std::move(bytes)) ? Outcome::kDone
                                                                : Outcome::kBadLocalKey;
}

void Finish(QueuePair& pair, const Work& work, std::optional<Reply> reply) {
  Device& device = pair.device();
  const Nic nic = CurrentNic(device.name);
  Completion completion = {work.id, pair.place.queue_pair};
  if (!reply || !nic.up) {
    const bool known = device.answered.contains(work.to.gid);
    completion.outcome = known ? Outcome::kStoppedAnswering : Outcome::kNeverAnswered;
  } else {
    if (device.routes.contains(work.to.gid)) device.answered.insert(work.to.gid);
    completion.outcome = reply->outcome;
  }
  if (work.is_read && completion.outcome == Outcome::kDone) {
    completion.outcome = Land(pair, nic, work.local, std::move(reply->bytes));
  }
  if (completion.outcome != Outcome::kDone) {
    Note("efa_error " + nic.name + " " + std::to_string(static_cast<int>(completion.outcome)));
  } else if (work.is_read) {
    CountReadBytes(device.gid, work.local.length);
    Note("read " + nic.name + " " + std::to_string(work.local.length) + " 0");
  }
  --pair.in_flight;
  QueueOf(pair.qp_base.send_cq).Add(completion);
}

int Start(QueuePair& pair, Work work) {
  const Nic nic = CurrentNic(pair.device().name);
  const uint64_t size_bytes = work.is_read ? work.local.length : work.bytes.size();
  if (pair.qp_base.state != IBV_QPS_RTS || (work.is_read && !nic.native_read) ||
      size_bytes > (work.is_read ? nic.max_message : kMessageBytes)) {
    return Breach("work that the device cannot do", EINVAL);
  }
  Request request = {Packet::From(nic, 0), pair.place, work.to, work.queue_key, work.is_read};
  request.packet.key = work.remote_key;
  request.packet.address = work.remote_address;
  request.packet.size_bytes = size_bytes;
  std::string bytes = std::move(work.bytes);

  const auto lock = Lock();
  if (pair.in_flight == pair.limits.max_send_wr) return ENOMEM;
  ++pair.in_flight;
  Clock::time_point& start = pair.device().busy_until;
  start = std::max(start, Clock::now());
  if (nic.bytes_per_second != 0) {
    start += std::chrono::microseconds(size_bytes * 1'000'000 / nic.bytes_per_second);
  }
  Transmit(request, std::move(bytes), start, std::chrono::milliseconds(nic.timeout_ms),
           [weak = std::weak_ptr(QueuePairs().at(pair.place)), work](std::optional<Reply> reply) {
             const auto lock = Lock();
             if (const auto alive = weak.lock()) Finish(*alive, work, std::move(reply));
           });
  return 0;
}

void SetPieces(Work& work, std::span<const ibv_sge> pieces) {
  if (work.is_read) work.local = pieces.front();
  if (work.is_read) return;
  for (const ibv_sge& piece : pieces) work.bytes.append(BytesOf(piece), piece.length);
}

void SetDestination(Work& work, ibv_ah* handle, uint32_t queue_pair, uint32_t queue_key) {
  work.to = {static_cast<AddressHandle*>(handle)->gid, queue_pair};
  work.queue_key = queue_key;
}

void AddPostingCalls(ibv_qp_ex& calls) {
  calls.wr_start = calls.wr_abort = [](ibv_qp_ex* qp) { PairOf(qp).batch.clear(); };
  calls.wr_send = [](ibv_qp_ex* qp) { PairOf(qp).batch.push_back({qp->wr_id}); };
  calls.wr_rdma_read = [](ibv_qp_ex* qp, uint32_t key, uint64_t address) {
    PairOf(qp).batch.push_back({qp->wr_id, /*is_read=*/true, key, address});
  };
  calls.wr_set_sge_list = [](ibv_qp_ex* qp, size_t count, const ibv_sge* pieces) {
    SetPieces(PairOf(qp).batch.back(), {pieces, count});
  };
  calls.wr_set_inline_data_list = [](ibv_qp_ex* qp, size_t count, const ibv_data_buf* pieces) {
    for (const ibv_data_buf& piece : std::span(pieces, count)) {
      PairOf(qp).batch.back().bytes.append(static_cast<const char*>(piece.addr), piece.length);
    }
  };
  calls.wr_set_ud_addr = [](ibv_qp_ex* qp, ibv_ah* handle, uint32_t queue_pair, uint32_t key) {
    SetDestination(PairOf(qp).batch.back(), handle, queue_pair, key);
  };
  calls.wr_complete = [](ibv_qp_ex* qp) {
    for (Work& work : PairOf(qp).batch) {
      if (const int error = Start(PairOf(qp), std::move(work)); error != 0) return error;
    }
    return 0;
  };
}

}  // namespace

std::optional<Reply> Serve(const Request& request, const std::string& bytes) {
  const auto lock = Lock();
  const auto found = QueuePairs().find(request.to);
  if (found == QueuePairs().end()) return Reply{Outcome::kNoSuchQueuePair};
  QueuePair& pair = *found->second;
  const Nic nic = CurrentNic(pair.device().name);
  if (!Reaches(request.packet, nic)) return std::nullopt;
  if (request.queue_key != pair.queue_key) return Reply{Outcome::kNoSuchQueuePair};
  const auto route = pair.device().routes.find(request.from.gid);
  const bool knows_sender = route != pair.device().routes.end();
  if (request.is_read) {
    if (!knows_sender) return Reply{Outcome::kNoAddressHandle};
    Answer answer = pair.regions().Read(request.packet);
    if (answer.verdict != Verdict::kDone) return Reply{Outcome::kBadRemoteKey};
    return Reply{Outcome::kDone, std::move(answer.bytes)};
  }
  if (pair.receives.empty()) return Reply{Outcome::kReceiverNotReady};
  const Work work = pair.receives.front();
  pair.receives.pop_front();
  Note("receive " + nic.name + " " + std::to_string(bytes.size()));
  QueueOf(pair.qp_base.recv_cq)
      .Add({work.id, pair.place.queue_pair, Land(pair, nic, work.local, bytes), IBV_WC_RECV,
            static_cast<uint32_t>(bytes.size()), request.from,
            knows_sender ? route->second.number : kUnknownSender});
  return Reply{};
}

int PostSend(ibv_qp* qp, ibv_send_wr* first, ibv_send_wr** rejected) {
  for (*rejected = first; *rejected != nullptr; *rejected = (*rejected)->next) {
    const ibv_send_wr& request = **rejected;
    Work work = {request.wr_id};
    SetPieces(work, std::span(request.sg_list, request.num_sge));
    SetDestination(work, request.wr.ud.ah, request.wr.ud.remote_qpn, request.wr.ud.remote_qkey);
    if (const int error = Start(PairOf(qp), std::move(work)); error != 0) return error;
  }
  return 0;
}

int PostReceive(ibv_qp* qp, ibv_recv_wr* first, ibv_recv_wr** rejected) {
  QueuePair& pair = PairOf(qp);
  const auto lock = Lock();
  for (*rejected = first; *rejected != nullptr; *rejected = (*rejected)->next) {
    if (pair.receives.size() == pair.limits.max_recv_wr) return ENOMEM;
    pair.receives.push_back({.id = (*rejected)->wr_id, .local = *(*rejected)->sg_list});
  }
  return 0;
}

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

ibv_qp* efadv_create_qp_ex(ibv_context* context, ibv_qp_init_attr_ex* shape,
                           efadv_qp_init_attr* /*extras*/, uint32_t /*size*/) {
  const Device& device = DeviceOf(context);
  const Nic nic = CurrentNic(device.name);
  const auto lock = Lock();
  const std::optional<uint32_t> number = ClaimQueuePair(device.gid, nic.max_qp);
  errno = ENOMEM;
  if (!number) return nullptr;
  const auto pair = std::make_shared<QueuePair>();
  pair->qp_base = {.context = context,
                   .qp_context = shape->qp_context,
                   .pd = shape->pd,
                   .send_cq = shape->send_cq,
                   .recv_cq = shape->recv_cq,
                   .qp_num = *number,
                   .qp_type = IBV_QPT_DRIVER};
  pair->place = {device.gid, *number};
  pair->limits = shape->cap;
  AddPostingCalls(*pair);
  ++static_cast<Domain*>(shape->pd)->children;
  ++QueueOf(shape->send_cq).queue_pairs;
  QueuePairs()[pair->place] = pair;
  Note("queue_pair " + nic.name + " 1 " + std::to_string(getpid()));
  return &pair->qp_base;
}

ibv_qp_ex* ibv_qp_to_qp_ex(ibv_qp* qp) { return &PairOf(qp); }

int ibv_query_qp_data_in_order(ibv_qp* /*qp*/, ibv_wr_opcode /*opcode*/, uint32_t /*flags*/) {
  return 0;
}

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attributes, int mask) {
  const auto lock = Lock();
  if ((mask & IBV_QP_STATE) != 0) qp->state = attributes->qp_state;
  if ((mask & IBV_QP_QKEY) != 0) PairOf(qp).queue_key = attributes->qkey;
  return 0;
}

int ibv_destroy_qp(ibv_qp* qp) {
  const auto lock = Lock();
  const Place place = PairOf(qp).place;
  for (ibv_cq* cq : {qp->send_cq, qp->recv_cq}) {
    std::erase_if(QueueOf(cq).waiting,
                  [qp](const Completion& entry) { return entry.queue_pair == qp->qp_num; });
  }
  --static_cast<Domain*>(qp->pd)->children;
  --QueueOf(qp->send_cq).queue_pairs;
  Note(std::string("queue_pair ") + qp->context->device->name + " -1 " + std::to_string(getpid()));
  ReleaseQueuePair(place);
  QueuePairs().erase(place);
  return 0;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace rdmad::doubles::efa
