#include <algorithm>
#include <cerrno>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/random.h"
#include "common/status.h"
#include "transports/fixed_record.h"
#include "transports/verbs/connector.h"

namespace rdmad::verbs {
namespace {

constexpr uint32_t kPsnMask = 0xFFFFFF;
constexpr uint32_t kFlowLabelMask = 0xFFFFF;

// Each of the 8 tries waits 4.096 us * 2^18, so a dead peer shows after about 8.6 s.
constexpr uint8_t kAckTimeout = 18;
constexpr uint8_t kRnrTimer = 12;
constexpr uint8_t kHopLimit = 255;

struct Address {
  Gid gid;
  std::array<uint32_t, kMaxLanes> qp_numbers;
  uint32_t lanes;
  uint32_t first_psn;
  uint16_t lid;
  uint8_t mtu;
  uint8_t responder_depth;
  Mark traffic_class;
  Mark service_level;
  // The reader's candidates, or the holder's choice.
  std::array<uint16_t, kMaxPartitions> partition_keys;
};

absl::StatusOr<Address> ParseAddress(const std::string& bytes) {
  RDMAD_ASSIGN_OR_RETURN(const auto address, DecodeRecord<Address>(bytes));
  if (address.mtu < IBV_MTU_256 || address.mtu > IBV_MTU_4096 || address.lanes < 1 ||
      address.lanes > kMaxLanes) {
    return InvalidArgument("the peer's address has MTU code %d and %d lanes", address.mtu,
                           address.lanes);
  }
  if (address.traffic_class > UINT8_MAX || address.service_level > kMaxServiceLevel) {
    return InvalidArgument("the peer's address has traffic class %d and service level %d",
                           address.traffic_class, address.service_level);
  }
  return address;
}

// Each end marks the packets that it sends, and the holder sends the weights. An end with no
// setting takes the other end's, so that configuring either node is enough.
uint8_t ChooseMark(Mark ours, Mark theirs) {
  return static_cast<uint8_t>(ours >= 0 ? ours : std::max<Mark>(theirs, 0));
}

// Use it only for INIT, RTR and RTS, with the fewest attributes. Some devices refuse anything more.
int Modify(const QueuePair& pair, ibv_qp_attr attributes, int mask) {
  return pair.device().library->modify_qp(pair.qp(), &attributes, mask | IBV_QP_STATE);
}

// On RoCE, the kernel resolves the peer's address during the move to RTR.
Problem ExplainRtrFailure(int error_number, const Gid& ours, const Gid& theirs) {
  switch (error_number) {
    case ETIMEDOUT:
      return Problem::kNoArpReply;
    case ENETUNREACH:
    case EHOSTUNREACH:
      return Problem::kNoRoute;
    case ENODEV:
    case ENODATA:
      return Problem::kGidUnusable;
    case EAFNOSUPPORT:
      return Problem::kAddressFamilyMismatch;
    default:
      return ours.IsIpv4() == theirs.IsIpv4() ? Problem::kUnexpected
                                              : Problem::kAddressFamilyMismatch;
  }
}

absl::Status Initialise(const QueuePair& pair, const Partition& partition) {
  const int rc = Modify(pair,
                        {.qp_state = IBV_QPS_INIT,
                         .qp_access_flags = IBV_ACCESS_REMOTE_READ,
                         .pkey_index = partition.index,
                         .port_num = pair.device().port_number},
                        IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT);
  return rc == 0 ? absl::OkStatus() : ErrnoError(rc, "ibv_modify_qp to INIT");
}

// Either end of a connection. The two differ only in their queue pairs' role.
class End final : public Dialling {
 public:
  static absl::StatusOr<std::unique_ptr<End>> Create(const std::shared_ptr<const Device>& device,
                                                     uint32_t lanes, QueuePair::Role role) {
    auto end = std::make_unique<End>();
    end->own_ = {.gid = device->gid.gid,
                 .lanes = lanes,
                 .first_psn = static_cast<uint32_t>(SecureRandom()) & kPsnMask,
                 .lid = device->port.lid,
                 .mtu = static_cast<uint8_t>(device->port.active_mtu),
                 .responder_depth = device->responder_depth(),
                 .traffic_class = ToMark(device->traffic_class()),
                 .service_level = ToMark(device->settings.tuning.service_level.value)};
    std::ranges::copy(KeysOf(device->partitions), end->own_.partition_keys.begin());
    for (uint32_t lane = 0; lane < lanes; ++lane) {
      RDMAD_ASSIGN_OR_RETURN(end->pairs_.emplace_back(), QueuePair::Create(device, role));
      end->own_.qp_numbers.at(lane) = end->pairs_.back()->qp()->qp_num;
    }
    return end;
  }

  std::string address() const override { return EncodeRecord(own_); }

  absl::StatusOr<QueuePairs> Connect(const std::string& peer_address, ChannelInfo& info) override {
    RDMAD_ASSIGN_OR_RETURN(const Address peer, ParseAddress(peer_address));
    if (peer.lanes != own_.lanes) return InvalidArgument("the peer has another number of lanes");
    RDMAD_ASSIGN_OR_RETURN(
        const Partition partition,
        FindSharedPartition(pairs_.front()->device().partitions, peer.partition_keys));
    own_.partition_keys = {partition.key};
    for (size_t lane = 0; lane < pairs_.size(); ++lane) {
      RDMAD_RETURN_IF_ERROR(Initialise(*pairs_[lane], partition));
      RDMAD_RETURN_IF_ERROR(ConnectLane(*pairs_[lane], peer, peer.qp_numbers.at(lane)));
    }
    info.detail = absl::StrCat("MTU ", MtuBytes(std::min(own_.mtu, peer.mtu)));
    if (own_.mtu != peer.mtu) {
      info.findings.push_back(
          {Problem::kMtuMismatch, absl::StrFormat("the MTU is %d here and %d on the peer",
                                                  MtuBytes(own_.mtu), MtuBytes(peer.mtu))});
    }
    return std::move(pairs_);
  }

 private:
  absl::Status ConnectLane(const QueuePair& pair, const Address& peer, uint32_t peer_qp) const {
    const Device& device = pair.device();
    int rc = Modify(pair,
                    {.qp_state = IBV_QPS_RTR,
                     .path_mtu = static_cast<ibv_mtu>(std::min(own_.mtu, peer.mtu)),
                     .rq_psn = peer.first_psn & kPsnMask,
                     .dest_qp_num = peer_qp,
                     .ah_attr = PathTo(device, peer),
                     .max_dest_rd_atomic = own_.responder_depth,
                     .min_rnr_timer = kRnrTimer},
                    IBV_QP_PATH_MTU | IBV_QP_RQ_PSN | IBV_QP_DEST_QPN | IBV_QP_AV |
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
    if (rc != 0) {
      return Diagnose(ExplainRtrFailure(rc, own_.gid, peer.gid),
                      ErrnoError(rc, "ibv_modify_qp to RTR, towards " + peer.gid.ToString()));
    }
    rc = Modify(
        pair,
        {.qp_state = IBV_QPS_RTS,
         .sq_psn = own_.first_psn,
         .max_rd_atomic = std::clamp<uint8_t>(peer.responder_depth, 1, device.initiator_depth()),
         .timeout = kAckTimeout,
         .retry_cnt = kRetries,
         .rnr_retry = 0},
        IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
            IBV_QP_RNR_RETRY);
    return rc == 0 ? absl::OkStatus() : ErrnoError(rc, "ibv_modify_qp to RTS");
  }

  ibv_ah_attr PathTo(const Device& device, const Address& peer) const {
    ibv_ah_attr path = {.dlid = peer.lid,
                        .sl = ChooseMark(own_.service_level, peer.service_level),
                        .port_num = device.port_number};
    // Within one InfiniBand subnet the LID is enough. Everything else needs a global header.
    const bool same_subnet =
        std::equal(peer.gid.bytes.begin(), peer.gid.bytes.begin() + 8, own_.gid.bytes.begin());
    if (device.is_roce() || !same_subnet || (device.port.flags & IBV_QPF_GRH_REQUIRED) != 0) {
      path.is_global = 1;
      std::ranges::copy(peer.gid.bytes, path.grh.dgid.raw);
      path.grh.sgid_index = static_cast<uint8_t>(device.gid.index);
      path.grh.hop_limit = kHopLimit;
      path.grh.traffic_class = ChooseMark(own_.traffic_class, peer.traffic_class);
    }
    // On RoCE v2 the flow label becomes the UDP source port, which switches and bonds hash. For a
    // label of zero, mlx5 derives one from the queue pair numbers, but not every driver does.
    if (own_.lanes > 1) path.grh.flow_label = 1 + (SecureRandom() % kFlowLabelMask);
    return path;
  }

  Address own_ = {};
  QueuePairs pairs_;
};

class DirectConnector final : public Connector {
 public:
  explicit DirectConnector(std::shared_ptr<const Device> device) : device_(std::move(device)) {}

  absl::StatusOr<std::unique_ptr<Dialling>> Dial(int lanes) override {
    return End::Create(device_, static_cast<uint32_t>(lanes), QueuePair::Role::kReader);
  }

  absl::StatusOr<Accepted> Accept(const std::string& reader_address) override {
    RDMAD_ASSIGN_OR_RETURN(const Address reader, ParseAddress(reader_address));
    RDMAD_ASSIGN_OR_RETURN(const auto end,
                           End::Create(device_, reader.lanes, QueuePair::Role::kHolder));
    ChannelInfo unused;
    RDMAD_ASSIGN_OR_RETURN(QueuePairs pairs, end->Connect(reader_address, unused));
    return Accepted{end->address(), std::make_shared<QueuePairs>(std::move(pairs))};
  }

 private:
  const std::shared_ptr<const Device> device_;
};

}  // namespace

std::unique_ptr<Connector> NewDirectConnector(std::shared_ptr<const Device> device) {
  return std::make_unique<DirectConnector>(std::move(device));
}

}  // namespace rdmad::verbs
