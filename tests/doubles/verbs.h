#pragma once

// The objects behind the verbs double, which the rdma_cm double shares.

#include <infiniband/verbs.h>

#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "tests/doubles/wire.h"

namespace rdmad::doubles {

inline int MtuBytes(ibv_mtu mtu) { return 128 << mtu; }

inline int PartitionSlots(const Nic& nic) { return nic.kind == "infiniband" ? 128 : 1; }

// A queue pair's number is its context's station, and then a serial number.
inline constexpr unsigned kSerialBits = 16;
inline uint32_t StationOf(uint32_t qp_number) { return qp_number >> kSerialBits; }

struct QueuePair;

struct Context : ibv_context {
  std::string nic;
  int children = 0;
  std::deque<ibv_async_event> events;
  int unacknowledged = 0;
  std::unique_ptr<Engine> watcher;
  int resets = 0;  // The NIC's, when it was opened. A later one leaves the context dead.

  std::unique_ptr<Station> station;  // One for all its queue pairs, from the first on.
  uint16_t pairs_made = 0;
  std::map<uint32_t, QueuePair*> pairs_by_peer;
  std::mutex link;  // Held for as long as a read takes on a slow NIC.
};

struct Domain : ibv_pd {
  Regions regions;
  int queue_pairs = 0;
};

struct CompletionChannel : ibv_comp_channel {
  std::deque<ibv_cq*> events;
};

struct CompletionQueue : ibv_cq {
  std::deque<ibv_wc> completions;
  bool armed = false;
  int unacknowledged = 0;
  int queue_pairs = 0;
  int outstanding = 0;  // Posted, and not yet polled.
};

struct PostedRead {
  ibv_send_wr request;
  ibv_sge target;
};

// An idle one has no thread and no descriptor.
struct QueuePair : ibv_qp {
  std::string nic;
  int depth = 0;
  ibv_qp_attr attributes = {};
  int roce_version = 0;
  bool through_cm = false;
  std::deque<PostedRead> posted;
  bool busy = false;
  bool destroyed = false;
  std::condition_variable changed;
};

// The device of that name, whether or not libibverbs would list it.
ibv_device* FindDevice(const std::string& nic);

// Has the queue pair answer the peer that `attributes` name. Under the lock.
void MakeReadyToReceive(QueuePair& pair, const ibv_qp_attr& attributes);

Answer Respond(const Context& context, const Packet& packet);

int PostSend(ibv_qp* qp, ibv_send_wr* first, ibv_send_wr** rejected);
int PollCompletions(ibv_cq* cq, int room, ibv_wc* into);
int RequestNotification(ibv_cq* cq, int solicited_only);

}  // namespace rdmad::doubles
