#pragma once

// The objects behind the verbs double, which the rdma_cm double shares.

#include <infiniband/verbs.h>

#include <deque>
#include <memory>
#include <string>

#include "tests/doubles/wire.h"

namespace rdmad::doubles {

inline constexpr int kMaxReadDepth = 16;

struct Context : ibv_context {
  std::string nic;
  int children = 0;
  std::deque<ibv_async_event> events;
  int unacknowledged = 0;
  std::unique_ptr<Engine> watcher;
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

struct QueuePair : ibv_qp {
  std::string nic;
  int depth = 0;
  ibv_qp_attr attributes = {};
  int roce_version = 0;
  bool through_cm = false;
  std::unique_ptr<Station> station;
  std::unique_ptr<Engine> engine;
};

// The device of that name, whether or not libibverbs would list it.
ibv_device* FindDevice(const std::string& nic);

int PostSend(ibv_qp* qp, ibv_send_wr* first, ibv_send_wr** rejected);
int PollCompletions(ibv_cq* cq, int room, ibv_wc* into);
int RequestNotification(ibv_cq* cq, int solicited_only);

}  // namespace rdmad::doubles
