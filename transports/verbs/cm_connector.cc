// Connects through rdma_cm. The holder's Accept issues a random ticket, which the reader presents
// in its connection request. So only a reader that came through the control port gets a queue pair.

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <map>
#include <utility>

#include "common/mutex.h"
#include "common/random.h"
#include "common/status.h"
#include "transports/fixed_record.h"
#include "transports/verbs/connector.h"

namespace rdmad::verbs {
namespace {

constexpr const char* kReaderAddress = "rdma_cm";
constexpr int kBacklog = 1024;
constexpr int kResolveMilliseconds = 1500;
constexpr absl::Duration kEventTimeout = absl::Seconds(3);

struct HolderAddress {
  Gid ip;
  uint64_t ticket;
  uint16_t port;
  Mark traffic_class;
  uint32_t responder_depth;
};

class CmDialling final : public Dialling {
 public:
  CmDialling(std::shared_ptr<const Device> device, int lanes)
      : device_(std::move(device)), lanes_(lanes) {}

  std::string address() const override { return kReaderAddress; }

  absl::StatusOr<QueuePairs> Connect(const std::string& holder_address,
                                     ChannelInfo& info) override {
    RDMAD_ASSIGN_OR_RETURN(const auto holder, DecodeRecord<HolderAddress>(holder_address));
    RDMAD_ASSIGN_OR_RETURN(const auto channel, CmChannel::Open(device_->listener->library()));
    QueuePairs pairs(static_cast<size_t>(lanes_));
    for (std::unique_ptr<QueuePair>& pair : pairs) {
      RDMAD_ASSIGN_OR_RETURN(std::unique_ptr<CmId> id, Resolve(channel, holder));
      RDMAD_ASSIGN_OR_RETURN(pair,
                             QueuePair::Create(device_, QueuePair::Role::kReader, std::move(id)));
      RDMAD_RETURN_IF_ERROR(Request(pair->id(), holder));
      RDMAD_RETURN_IF_ERROR(pair->id().MoveTo(device_->parking));
    }
    info.detail = "through rdma_cm";
    return pairs;
  }

 private:
  absl::StatusOr<std::unique_ptr<CmId>> Resolve(const std::shared_ptr<const CmChannel>& channel,
                                                const HolderAddress& holder) const {
    const Gid& own = device_->cm_address.address;
    if (own.IsIpv4() != holder.ip.IsIpv4()) {
      return Diagnose(Problem::kAddressFamilyMismatch,
                      Unavailable("%s cannot reach %s", own.ToString(), holder.ip.ToString()));
    }
    RDMAD_ASSIGN_OR_RETURN(std::unique_ptr<CmId> id, CmId::Create(channel));
    // On RoCE, the request sets the class for both ends. Prefer the holder's: it sends the weights.
    const Mark traffic_class =
        holder.traffic_class >= 0 ? holder.traffic_class : ToMark(device_->traffic_class());
    if (traffic_class >= 0) {
      RDMAD_RETURN_IF_ERROR(id->SetTrafficClass(static_cast<uint8_t>(traffic_class)));
    }
    const CmLibrary& cm = *id->library();
    if (cm.resolve_addr(id->get(), own.WithPort(0).get(), holder.ip.WithPort(holder.port).get(),
                        kResolveMilliseconds) != 0) {
      return Diagnose(Problem::kNoRoute, ErrnoError(errno, "rdma_resolve_addr"));
    }
    RDMAD_RETURN_IF_ERROR(id->Await(RDMA_CM_EVENT_ADDR_RESOLVED, kEventTimeout));
    if (cm.resolve_route(id->get(), kResolveMilliseconds) != 0) {
      return Diagnose(Problem::kNoRoute, ErrnoError(errno, "rdma_resolve_route"));
    }
    RDMAD_RETURN_IF_ERROR(id->Await(RDMA_CM_EVENT_ROUTE_RESOLVED, kEventTimeout));
    return id;
  }

  absl::Status Request(const CmId& id, const HolderAddress& holder) const {
    rdma_conn_param terms = {.private_data = &holder.ticket,
                             .private_data_len = sizeof(holder.ticket),
                             .responder_resources = 1,
                             .initiator_depth = static_cast<uint8_t>(std::clamp<uint32_t>(
                                 holder.responder_depth, 1, device_->initiator_depth())),
                             .retry_count = kRetries};
    if (id.library()->connect(id.get(), &terms) != 0) return ErrnoError(errno, "rdma_connect");
    return id.Await(RDMA_CM_EVENT_ESTABLISHED, kEventTimeout);
  }

  const std::shared_ptr<const Device> device_;
  const int lanes_;
};

// Answers connection requests. The queue pairs that it makes belong to their ticket.
class Listener final : public Poller::Source {
 public:
  explicit Listener(std::shared_ptr<const Device> device) : device_(std::move(device)) {}

  Accepted IssueTicket() {
    const uint64_t ticket = SecureRandom();
    const auto pairs = std::make_shared<QueuePairs>();
    const MutexLock lock(mutex_);
    std::erase_if(tickets_, [](const auto& entry) { return entry.second.expired(); });
    tickets_[ticket] = pairs;
    // The port number is at the same offset in IPv4 and IPv6 socket addresses.
    const uint16_t port = ntohs(device_->listener->get()->route.addr.src_sin.sin_port);
    return {
        EncodeRecord(HolderAddress{device_->cm_address.address, ticket, port,
                                   ToMark(device_->traffic_class()), device_->responder_depth()}),
        pairs};
  }

  int fd() const override { return device_->listener->fd(); }

  Poller::Next Step() override {
    const CmLibrary& cm = *device_->listener->library();
    rdma_cm_event* event = nullptr;
    while (cm.get_cm_event(device_->listener->get()->channel, &event) == 0) {
      const rdma_cm_event copy = *event;
      const bool is_request = copy.event == RDMA_CM_EVENT_CONNECT_REQUEST;
      uint64_t ticket = 0;
      if (is_request && copy.param.conn.private_data_len >= sizeof(ticket)) {
        std::memcpy(&ticket, copy.param.conn.private_data, sizeof(ticket));
      }
      cm.ack_cm_event(event);
      // A failure destroys the identifier, which the reader sees as a rejection.
      if (is_request) Answer(copy.id, ticket, copy.param.conn).IgnoreError();
    }
    return errno == EAGAIN ? Poller::Next::kReadable : Poller::Next::kTick;
  }

 private:
  absl::Status Answer(rdma_cm_id* request, uint64_t ticket, const rdma_conn_param& asked) {
    const std::shared_ptr<const CmLibrary>& cm = device_->listener->library();
    auto id = std::make_unique<CmId>(device_->listener->channel(), request);
    RDMAD_RETURN_IF_ERROR(id->MoveTo(device_->parking));
    const std::shared_ptr<QueuePairs> pairs = Redeem(ticket);
    if (pairs == nullptr || pairs->size() >= kMaxLanes) {
      cm->reject(request, nullptr, 0);
      return NotFound("no such ticket");
    }
    RDMAD_ASSIGN_OR_RETURN(auto pair,
                           QueuePair::Create(device_, QueuePair::Role::kHolder, std::move(id)));
    rdma_conn_param terms = {.responder_resources = std::clamp<uint8_t>(
                                 asked.responder_resources, 1, device_->responder_depth()),
                             .initiator_depth = std::min<uint8_t>(asked.initiator_depth, 1)};
    if (cm->accept(request, &terms) != 0) return ErrnoError(errno, "rdma_accept");
    pairs->push_back(std::move(pair));
    return absl::OkStatus();
  }

  std::shared_ptr<QueuePairs> Redeem(uint64_t ticket) {
    const MutexLock lock(mutex_);
    const auto found = tickets_.find(ticket);
    return found == tickets_.end() ? nullptr : found->second.lock();
  }

  const std::shared_ptr<const Device> device_;
  Mutex mutex_;
  std::map<uint64_t, std::weak_ptr<QueuePairs>> tickets_ ABSL_GUARDED_BY(mutex_);
};

class CmConnector final : public Connector {
 public:
  CmConnector(std::shared_ptr<const Device> device, std::shared_ptr<Listener> listener)
      : device_(std::move(device)), listener_(std::move(listener)) {}

  absl::StatusOr<std::unique_ptr<Dialling>> Dial(int lanes) override {
    return std::make_unique<CmDialling>(device_, lanes);
  }

  absl::StatusOr<Accepted> Accept(const std::string& reader_address) override {
    if (reader_address != kReaderAddress) return InvalidArgument("the peer does not use rdma_cm");
    return listener_->IssueTicket();
  }

 private:
  const std::shared_ptr<const Device> device_;
  const std::shared_ptr<Listener> listener_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Connector>> NewCmConnector(std::shared_ptr<const Device> device,
                                                          Poller& poller) {
  const CmId& id = *device->listener;
  // On iWARP, accepted connections inherit the listener's traffic class.
  if (const std::optional<uint8_t> traffic_class = device->traffic_class()) {
    RDMAD_RETURN_IF_ERROR(id.SetTrafficClass(*traffic_class));
  }
  if (id.library()->listen(id.get(), kBacklog) != 0) return ErrnoError(errno, "rdma_listen");
  auto listener = std::make_shared<Listener>(device);
  poller.Wake(listener);
  return std::make_unique<CmConnector>(std::move(device), std::move(listener));
}

}  // namespace rdmad::verbs
