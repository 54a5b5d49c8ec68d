// librdmacm, for IPv4. As in the real one, its device contexts are its own.

#include <rdma/rdma_cma.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <future>
#include <map>

#include "tests/doubles/verbs.h"

namespace rdmad::doubles {
namespace {

struct Event : rdma_cm_event {
  uint64_t data = 0;
};

struct EventChannel : rdma_event_channel {
  std::deque<Event*> events;
  int ids = 0;
};

struct Id : rdma_cm_id {
  std::string nic;
  int unacknowledged = 0;
  std::unique_ptr<Station> listener;  // Its number is the port.
  uint8_t type_of_service = 0;
  uint8_t traffic_class = 0;  // Of the path: the type of service when the route was resolved.
  uint32_t peer = 0;          // The port to connect to, or the queue pair that asks.
  std::shared_ptr<std::promise<uint32_t>> answer;  // To a request: our queue pair, or zero.
};

int Fail(int error) {
  errno = error;
  return -1;
}

Ip IpOf(const sockaddr* address) {
  Ip ip = ParseIp("0.0.0.0");
  std::memcpy(&ip[12], &reinterpret_cast<const sockaddr_in*>(address)->sin_addr, 4);
  return ip;
}

ibv_context* ContextOf(const std::string& nic) {
  static constinit std::mutex mutex;
  const std::scoped_lock lock(mutex);
  static auto* contexts = new std::map<std::string, ibv_context*>();
  ibv_context*& context = (*contexts)[nic];
  if (context == nullptr) context = ibv_open_device(FindDevice(nic));
  return context;
}

void Raise(rdma_event_channel* channel, const Event& event) {
  const auto lock = Lock();
  static_cast<EventChannel*>(channel)->events.push_back(new Event(event));
  Signal(channel->fd);
}

int Raise(rdma_cm_id* id, rdma_cm_event_type type, int status = 0) {
  Raise(id->channel, {{.id = id, .event = type, .status = status}});
  return 0;
}

void Establish(Id& id, uint32_t peer, const rdma_conn_param& terms) {
  const auto lock = Lock();
  auto& pair = *static_cast<QueuePair*>(id.qp);
  MakeReadyToReceive(pair, {.path_mtu = IBV_MTU_1024,
                            .dest_qp_num = peer,
                            .qp_access_flags = IBV_ACCESS_REMOTE_READ,
                            .ah_attr = {.grh = {.traffic_class = id.traffic_class}},
                            .max_rd_atomic = terms.initiator_depth,
                            .max_dest_rd_atomic = terms.responder_resources});
  pair.state = IBV_QPS_RTS;
}

Answer OnRequest(Id& listener, const Packet& packet) {
  const Nic nic = CurrentNic(listener.nic);
  if (!Reaches(packet, nic)) return {};
  const auto answer = std::make_shared<std::promise<uint32_t>>();
  std::future<uint32_t> accepted = answer->get_future();
  auto* id =
      new Id{{.verbs = listener.verbs, .channel = listener.channel, .port_num = 1}, listener.nic};
  id->peer = packet.station;
  id->answer = answer;
  // On RoCE the request names the path. On iWARP the listening socket's setting is inherited.
  id->traffic_class =
      nic.kind == "iwarp" ? listener.type_of_service : static_cast<uint8_t>(packet.address);
  Event event = {{.id = id, .listen_id = &listener, .event = RDMA_CM_EVENT_CONNECT_REQUEST},
                 packet.key};
  event.param.conn = {.private_data_len = sizeof(packet.key),
                      .responder_resources = static_cast<uint8_t>(packet.size_bytes)};
  {
    const auto lock = Lock();
    ++static_cast<EventChannel*>(id->channel)->ids;
  }
  Raise(listener.channel, event);
  if (accepted.wait_for(std::chrono::seconds(2)) != std::future_status::ready) return {};
  const uint32_t number = accepted.get();
  return {number == 0 ? Verdict::kBadRequest : Verdict::kDone, std::to_string(number)};
}

// Takes an identifier off its channel, and returns its unread events. Under the lock.
std::vector<Event*> Leave(const rdma_cm_id& id) {
  auto& channel = *static_cast<EventChannel*>(id.channel);
  --channel.ids;
  std::vector<Event*> unread;
  std::erase_if(channel.events, [&](Event* event) {
    if (event->id != &id) return false;
    unread.push_back(event);
    return TakeSignal(channel.fd);
  });
  return unread;
}

void Reply(Id& id, uint32_t number) {
  if (id.answer != nullptr) std::exchange(id.answer, nullptr)->set_value(number);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
extern "C" {

rdma_event_channel* rdma_create_event_channel() { return new EventChannel{{NewEventCounter()}}; }

void rdma_destroy_event_channel(rdma_event_channel* destroyed) {
  const auto lock = Lock();
  const std::unique_ptr<EventChannel> channel(static_cast<EventChannel*>(destroyed));
  if (channel->ids != 0) Breach("an event channel was destroyed before its identifiers");
  for (const Event* event : channel->events) delete event;
  close(channel->fd);
}

int rdma_get_cm_event(rdma_event_channel* channel, rdma_cm_event** out) {
  const auto lock = Lock();
  if (!TakeSignal(channel->fd)) return -1;
  auto& events = static_cast<EventChannel*>(channel)->events;
  Event* event = events.front();
  events.pop_front();
  event->param.conn.private_data = &event->data;
  ++static_cast<Id*>(event->id)->unacknowledged;
  *out = event;
  return 0;
}

int rdma_ack_cm_event(rdma_cm_event* event) {
  const auto lock = Lock();
  --static_cast<Id*>(event->id)->unacknowledged;
  delete static_cast<Event*>(event);
  return 0;
}

const char* rdma_event_str(rdma_cm_event_type type) {
  if (type == RDMA_CM_EVENT_ADDR_ERROR) return "RDMA_CM_EVENT_ADDR_ERROR";
  return type == RDMA_CM_EVENT_REJECTED ? "RDMA_CM_EVENT_REJECTED" : "RDMA_CM_EVENT_UNREACHABLE";
}

int rdma_create_id(rdma_event_channel* channel, rdma_cm_id** out, void* /*user*/,
                   rdma_port_space /*space*/) {
  const auto lock = Lock();
  ++static_cast<EventChannel*>(channel)->ids;
  *out = new Id{{.channel = channel}};
  return 0;
}

int rdma_destroy_id(rdma_cm_id* destroyed) {
  const std::unique_ptr<Id> id(static_cast<Id*>(destroyed));
  Reply(*id, 0);
  id->listener.reset();
  const auto lock = Lock();
  if (id->qp != nullptr) Breach("an identifier was destroyed before its queue pair");
  if (id->unacknowledged != 0) Breach("destroying an identifier would wait for an acknowledgement");
  for (const Event* event : Leave(*id)) delete event;
  return 0;
}

int rdma_migrate_id(rdma_cm_id* id, rdma_event_channel* channel) {
  const auto lock = Lock();
  if (static_cast<Id*>(id)->unacknowledged != 0)
    Breach("migrating would wait for an acknowledgement");
  for (Event* event : Leave(*id)) {
    static_cast<EventChannel*>(channel)->events.push_back(event);
    Signal(channel->fd);
  }
  id->channel = channel;
  ++static_cast<EventChannel*>(channel)->ids;
  return 0;
}

int rdma_bind_addr(rdma_cm_id* id, sockaddr* address) {
  const auto is_it = [&](const GidSlot& slot) {
    return slot.ours && ParseIp(slot.ip) == IpOf(address);
  };
  const auto profile = CurrentProfile();
  for (const Nic& nic : profile->nics) {
    if (address->sa_family != AF_INET || std::ranges::none_of(nic.gids, is_it)) continue;
    static_cast<Id*>(id)->nic = nic.name;
    id->verbs = ContextOf(nic.name);
    id->port_num = 1;
    id->route.addr.addr.ibaddr.pkey = htobe16(nic.pkeys.front());
    return 0;
  }
  return Fail(EADDRNOTAVAIL);
}

int rdma_set_option(rdma_cm_id* id, int level, int name, void* value, size_t size) {
  if (level != RDMA_OPTION_ID || name != RDMA_OPTION_ID_TOS || size != sizeof(uint8_t)) {
    return Fail(Breach("an option other than one byte of type of service", EINVAL));
  }
  static_cast<Id*>(id)->type_of_service = *static_cast<uint8_t*>(value);
  return 0;
}

int rdma_listen(rdma_cm_id* listening, int /*backlog*/) {
  auto& id = *static_cast<Id*>(listening);
  id.listener =
      std::make_unique<Station>([&id](const Packet& packet) { return OnRequest(id, packet); });
  id.route.addr.src_sin.sin_port = htons(static_cast<uint16_t>(id.listener->number()));
  return 0;
}

int rdma_resolve_addr(rdma_cm_id* resolving, sockaddr* from, sockaddr* to, int /*milliseconds*/) {
  auto& id = *static_cast<Id*>(resolving);
  if (from == nullptr) return Fail(Breach("the routing table was left to choose the port", EINVAL));
  if (rdma_bind_addr(&id, from) != 0) return -1;
  id.peer = ntohs(reinterpret_cast<sockaddr_in*>(to)->sin_port);
  if (AnswersArp(CurrentNic(id.nic), IpOf(to))) return Raise(&id, RDMA_CM_EVENT_ADDR_RESOLVED);
  return Raise(&id, RDMA_CM_EVENT_ADDR_ERROR, -ETIMEDOUT);
}

int rdma_resolve_route(rdma_cm_id* id, int /*milliseconds*/) {
  static_cast<Id*>(id)->traffic_class = static_cast<Id*>(id)->type_of_service;
  return Raise(id, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

int rdma_create_qp(rdma_cm_id* id, ibv_pd* domain, ibv_qp_init_attr* shape) {
  if (domain->context != id->verbs)
    return Fail(Breach("a domain from another context than rdma_cm's", EINVAL));
  id->qp = ibv_create_qp(domain, shape);
  if (id->qp == nullptr) return -1;
  const auto lock = Lock();
  static_cast<QueuePair*>(id->qp)->through_cm = true;
  return 0;
}

int rdma_connect(rdma_cm_id* connecting, rdma_conn_param* terms) {
  auto& id = *static_cast<Id*>(connecting);
  const Nic nic = CurrentNic(id.nic);
  if (terms->initiator_depth < 1 || terms->initiator_depth > nic.read_depth) {
    return Fail(Breach("an initiator depth beyond the device's", EINVAL));
  }
  Packet packet = Packet::From(nic, id.qp->qp_num);
  packet.address = id.traffic_class;
  std::memcpy(&packet.key, terms->private_data,
              std::min<size_t>(terms->private_data_len, sizeof(packet.key)));
  packet.size_bytes = terms->initiator_depth;
  const auto [verdict, bytes] = Send(nic, id.peer, packet);
  Note("rdma_connect " + nic.name);
  if (verdict == Verdict::kSilence) return Raise(&id, RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
  if (verdict != Verdict::kDone) return Raise(&id, RDMA_CM_EVENT_REJECTED, -ECONNREFUSED);
  Establish(id, static_cast<uint32_t>(std::stoul(bytes)), *terms);
  return Raise(&id, RDMA_CM_EVENT_ESTABLISHED);
}

int rdma_accept(rdma_cm_id* accepting, rdma_conn_param* terms) {
  auto& id = *static_cast<Id*>(accepting);
  if (terms->responder_resources < 1 ||
      terms->responder_resources > CurrentNic(id.nic).read_depth) {
    return Fail(Breach("a responder depth beyond the device's", EINVAL));
  }
  Establish(id, id.peer, *terms);
  Reply(id, id.qp->qp_num);
  return Raise(&id, RDMA_CM_EVENT_ESTABLISHED);
}

int rdma_reject(rdma_cm_id* id, const void* /*data*/, uint8_t /*size*/) {
  Reply(*static_cast<Id*>(id), 0);
  return 0;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

}  // namespace rdmad::doubles
