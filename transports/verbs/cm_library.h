#pragma once

#include <rdma/rdma_cma.h>

#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace rdmad::verbs {

// librdmacm, loaded only for a port that connects through it.
struct CmLibrary {
  static absl::StatusOr<std::shared_ptr<const CmLibrary>> Load();

  decltype(&rdma_create_event_channel) create_event_channel;
  decltype(&rdma_destroy_event_channel) destroy_event_channel;
  decltype(&rdma_get_cm_event) get_cm_event;
  decltype(&rdma_ack_cm_event) ack_cm_event;
  decltype(&rdma_event_str) event_str;
  decltype(&rdma_create_id) create_id;
  decltype(&rdma_destroy_id) destroy_id;
  decltype(&rdma_migrate_id) migrate_id;
  decltype(&rdma_bind_addr) bind_addr;
  decltype(&rdma_set_option) set_option;
  decltype(&rdma_listen) listen;
  decltype(&rdma_resolve_addr) resolve_addr;
  decltype(&rdma_resolve_route) resolve_route;
  decltype(&rdma_create_qp) create_qp;
  decltype(&rdma_connect) connect;
  decltype(&rdma_accept) accept;
  decltype(&rdma_reject) reject;
};

// An rdma_cm event channel: the descriptor on which identifiers' events arrive.
class CmChannel {
 public:
  static absl::StatusOr<std::shared_ptr<const CmChannel>> Open(
      std::shared_ptr<const CmLibrary> library);

  rdma_event_channel* get() const { return channel_.get(); }
  const std::shared_ptr<const CmLibrary>& library() const { return library_; }

 private:
  explicit CmChannel(std::shared_ptr<const CmLibrary> library);

  const std::shared_ptr<const CmLibrary> library_;
  const std::unique_ptr<rdma_event_channel, void (*)(rdma_event_channel*)> channel_;
};

// An rdma_cm identifier.
class CmId {
 public:
  static absl::StatusOr<std::unique_ptr<CmId>> Create(std::shared_ptr<const CmChannel> channel);

  // Takes over `id`, as for a connection request whose event has been acknowledged.
  CmId(std::shared_ptr<const CmChannel> channel, rdma_cm_id* id)
      : channel_(std::move(channel)), id_(id) {}

  CmId(const CmId&) = delete;
  CmId& operator=(const CmId&) = delete;
  ~CmId();

  rdma_cm_id* get() const { return id_; }
  int fd() const { return channel_->get()->fd; }
  const std::shared_ptr<const CmChannel>& channel() const { return channel_; }
  const std::shared_ptr<const CmLibrary>& library() const { return channel_->library(); }

  // Redirects the identifier's events, including unread ones, to another channel.
  absl::Status MoveTo(std::shared_ptr<const CmChannel> channel);

  // Call before listening, or before resolving the route. Without it the host's default applies.
  absl::Status SetTrafficClass(uint8_t traffic_class) const;

  // Waits for the next event, and fails unless it is `expected`. No other identifier may be using
  // the channel.
  absl::Status Await(rdma_cm_event_type expected, absl::Duration timeout) const;

 private:
  std::shared_ptr<const CmChannel> channel_;
  rdma_cm_id* const id_;
};

}  // namespace rdmad::verbs
