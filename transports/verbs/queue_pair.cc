#include "transports/verbs/queue_pair.h"

#include <algorithm>
#include <cerrno>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/random.h"
#include "common/status.h"
#include "transports/fixed_record.h"

namespace rdmad::verbs {
namespace {

constexpr uint32_t kPsnMask = 0xFFFFFF;
constexpr int kMaxReadsOnTheWire = 128;

// Each of the 8 tries waits 4.096 us * 2^18, so a dead peer shows after about 8.6 s.
constexpr uint8_t kAckTimeout = 18;
constexpr uint8_t kRetries = 7;
constexpr uint8_t kRnrTimer = 12;
constexpr uint8_t kHopLimit = 255;

uint8_t ClampReads(int device_limit) {
  return static_cast<uint8_t>(std::clamp(device_limit, 1, kMaxReadsOnTheWire));
}

}  // namespace

struct QueuePair::Address {
  Gid gid;
  uint32_t qp_number;
  uint32_t first_psn;
  uint16_t lid;
  uint8_t mtu;
  uint8_t reads_served_at_once;
};

QueuePair::QueuePair(std::shared_ptr<const Device> device, int depth)
    : device_(std::move(device)),
      depth_(std::max(1, std::min({depth, device_->limits.max_qp_wr, device_->limits.max_cqe}))),
      first_psn_(static_cast<uint32_t>(SecureRandom()) & kPsnMask),
      mtu_(device_->port.active_mtu),
      events_(nullptr, device_->library->destroy_comp_channel),
      cq_(nullptr, device_->library->destroy_cq),
      qp_(nullptr, device_->library->destroy_qp) {}

absl::StatusOr<std::unique_ptr<QueuePair>> QueuePair::Create(std::shared_ptr<const Device> device,
                                                             int depth) {
  std::unique_ptr<QueuePair> pair(new QueuePair(std::move(device), depth));
  const Device& nic = *pair->device_;
  const Library& verbs = *nic.library;

  pair->events_.reset(verbs.create_comp_channel(nic.context.get()));
  if (pair->events_ == nullptr) return ErrnoError(errno, "ibv_create_comp_channel");
  RDMAD_RETURN_IF_ERROR(MakeNonBlocking(pair->events_->fd));
  pair->cq_.reset(verbs.create_cq(nic.context.get(), pair->depth_, nullptr, pair->events(), 0));
  if (pair->cq_ == nullptr) return ErrnoError(errno, "ibv_create_cq");

  // Nothing is ever received, but eRDMA refuses a queue pair with no receive slot.
  ibv_qp_init_attr shape = {.send_cq = pair->cq(),
                            .recv_cq = pair->cq(),
                            .cap = {.max_send_wr = static_cast<uint32_t>(pair->depth_),
                                    .max_recv_wr = 1,
                                    .max_send_sge = 1,
                                    .max_recv_sge = 1},
                            .qp_type = IBV_QPT_RC};
  pair->qp_.reset(verbs.create_qp(nic.domain.get(), &shape));
  if (pair->qp_ == nullptr) return ErrnoError(errno, "ibv_create_qp for RC");

  RDMAD_RETURN_IF_ERROR(pair->Modify({.qp_state = IBV_QPS_INIT,
                                      .qp_access_flags = IBV_ACCESS_REMOTE_READ,
                                      .pkey_index = 0,
                                      .port_num = nic.port_number},
                                     IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT,
                                     "INIT"));
  return pair;
}

std::string QueuePair::address() const {
  return EncodeRecord(Address{.gid = device_->gid.gid,
                              .qp_number = qp_->qp_num,
                              .first_psn = first_psn_,
                              .lid = device_->port.lid,
                              .mtu = static_cast<uint8_t>(device_->port.active_mtu),
                              .reads_served_at_once = ClampReads(device_->limits.max_qp_rd_atom)});
}

absl::Status QueuePair::Connect(const std::string& peer_address) {
  RDMAD_ASSIGN_OR_RETURN(const auto peer, DecodeRecord<Address>(peer_address));
  if (peer.mtu < IBV_MTU_256 || peer.mtu > IBV_MTU_4096) {
    return InvalidArgument("the peer's address has the unknown MTU code %d", peer.mtu);
  }
  mtu_ = std::min(mtu_, static_cast<ibv_mtu>(peer.mtu));

  const absl::Status ready =
      Modify({.qp_state = IBV_QPS_RTR,
              .path_mtu = mtu_,
              .rq_psn = peer.first_psn & kPsnMask,
              .dest_qp_num = peer.qp_number,
              .ah_attr = PathTo(peer),
              .max_dest_rd_atomic = ClampReads(device_->limits.max_qp_rd_atom),
              .min_rnr_timer = kRnrTimer},
             IBV_QP_PATH_MTU | IBV_QP_RQ_PSN | IBV_QP_DEST_QPN | IBV_QP_AV |
                 IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
             "RTR");
  if (!ready.ok()) {
    return Unavailable(
        "%s (%s) cannot reach %s: %s. %s", device_->name, device_->gid.gid.ToString(),
        peer.gid.ToString(), ready.message(),
        absl::IsDeadlineExceeded(ready)
            ? "That address did not answer ARP; check that the ports share a subnet or a route"
            : "Check that both ports have addresses of one IP family, with a route between them");
  }
  return Modify({.qp_state = IBV_QPS_RTS,
                 .sq_psn = first_psn_,
                 .max_rd_atomic = ClampReads(
                     std::min<int>(device_->limits.max_qp_init_rd_atom, peer.reads_served_at_once)),
                 .timeout = kAckTimeout,
                 .retry_cnt = kRetries,
                 .rnr_retry = 0},
                IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                    IBV_QP_RNR_RETRY,
                "RTS");
}

bool QueuePair::Destroy() {
  ibv_qp* qp = qp_.release();
  const int rc = qp == nullptr ? 0 : device_->library->destroy_qp(qp);
  return rc == 0 || rc == EIO;  // EIO: the device is gone, and the kernel has destroyed it already.
}

absl::Status QueuePair::Modify(ibv_qp_attr attributes, int mask, const char* state) {
  const int rc = device_->library->modify_qp(qp(), &attributes, mask | IBV_QP_STATE);
  return rc == 0 ? absl::OkStatus() : ErrnoError(rc, absl::StrCat("ibv_modify_qp to ", state));
}

ibv_ah_attr QueuePair::PathTo(const Address& peer) const {
  ibv_ah_attr path = {.dlid = peer.lid, .port_num = device_->port_number};
  // Within one InfiniBand subnet the LID is enough. Everything else needs a global header.
  const bool same_subnet = std::equal(peer.gid.bytes.begin(), peer.gid.bytes.begin() + 8,
                                      device_->gid.gid.bytes.begin());
  if (device_->is_roce() || !same_subnet || (device_->port.flags & IBV_QPF_GRH_REQUIRED) != 0) {
    path.is_global = 1;
    std::ranges::copy(peer.gid.bytes, path.grh.dgid.raw);
    path.grh.sgid_index = static_cast<uint8_t>(device_->gid.index);
    path.grh.hop_limit = kHopLimit;
  }
  return path;
}

}  // namespace rdmad::verbs
