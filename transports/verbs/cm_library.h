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

// An rdma_cm identifier with an event channel of its own, so that nobody else handles its events.
class CmId {
 public:
  static absl::StatusOr<std::unique_ptr<CmId>> Create(std::shared_ptr<const CmLibrary> library);

  // Takes over the identifier of a connection request, whose event has been acknowledged.
  static absl::StatusOr<std::unique_ptr<CmId>> Adopt(std::shared_ptr<const CmLibrary> library,
                                                     rdma_cm_id* id);

  CmId(const CmId&) = delete;
  CmId& operator=(const CmId&) = delete;
  ~CmId();

  rdma_cm_id* get() const { return id_; }
  int fd() const { return events_->fd; }
  const std::shared_ptr<const CmLibrary>& library() const { return library_; }

  // Call before listening, or before resolving the route. Without it the host's default applies.
  absl::Status SetTrafficClass(uint8_t traffic_class) const;

  // Waits for the next event. Any other than `expected` is an error.
  absl::Status Await(rdma_cm_event_type expected, absl::Duration timeout) const;

 private:
  explicit CmId(std::shared_ptr<const CmLibrary> library) : library_(std::move(library)) {}
  absl::Status OpenEvents();

  const std::shared_ptr<const CmLibrary> library_;
  rdma_event_channel* events_ = nullptr;
  rdma_cm_id* id_ = nullptr;
};

}  // namespace rdmad::verbs
