#include "transports/verbs/cm_library.h"

#include <poll.h>

#include <cerrno>
#include <utility>

#include "common/dynamic_library.h"
#include "common/units.h"
#include "transports/discovery/verbs_library.h"
#include "transports/finding.h"

namespace rdmad::verbs {
namespace {

absl::Status ExplainEvent(const CmLibrary& library, rdma_cm_event_type type, int status) {
  const char* name = library.event_str(type);
  const absl::Status error =
      status < 0 ? ErrnoError(-status, name) : Unavailable("%s with status %d", name, status);
  if (type == RDMA_CM_EVENT_REJECTED) return Diagnose(Problem::kConnectionRejected, error);
  if (type == RDMA_CM_EVENT_ADDR_ERROR || type == RDMA_CM_EVENT_ROUTE_ERROR) {
    return Diagnose(status == -ETIMEDOUT ? Problem::kNoArpReply : Problem::kNoRoute, error);
  }
  return Diagnose(Problem::kNoResponse, error);
}

}  // namespace

absl::StatusOr<std::shared_ptr<const CmLibrary>> CmLibrary::Load() {
  DynamicLibrary file("librdmacm.so.1");
  const auto bind = [&](auto& function, const char* name) {
    file.Bind(function, name, "RDMACM_1.0");
  };
  auto library = std::make_shared<CmLibrary>();
  bind(library->create_event_channel, "rdma_create_event_channel");
  bind(library->destroy_event_channel, "rdma_destroy_event_channel");
  bind(library->get_cm_event, "rdma_get_cm_event");
  bind(library->ack_cm_event, "rdma_ack_cm_event");
  bind(library->event_str, "rdma_event_str");
  bind(library->create_id, "rdma_create_id");
  bind(library->destroy_id, "rdma_destroy_id");
  bind(library->migrate_id, "rdma_migrate_id");
  bind(library->bind_addr, "rdma_bind_addr");
  bind(library->set_option, "rdma_set_option");
  bind(library->listen, "rdma_listen");
  bind(library->resolve_addr, "rdma_resolve_addr");
  bind(library->resolve_route, "rdma_resolve_route");
  bind(library->create_qp, "rdma_create_qp");
  bind(library->connect, "rdma_connect");
  bind(library->accept, "rdma_accept");
  bind(library->reject, "rdma_reject");
  RDMAD_RETURN_IF_ERROR(Diagnose(Problem::kRdmaCmMissing, file.status()));
  return library;
}

absl::StatusOr<std::unique_ptr<CmId>> CmId::Create(std::shared_ptr<const CmLibrary> library) {
  std::unique_ptr<CmId> made(new CmId(std::move(library)));
  RDMAD_RETURN_IF_ERROR(Diagnose(Problem::kRdmaCmMissing, made->OpenEvents()));
  if (made->library_->create_id(made->events_, &made->id_, nullptr, RDMA_PS_TCP) != 0) {
    return ErrnoError(errno, "rdma_create_id");
  }
  return made;
}

absl::StatusOr<std::unique_ptr<CmId>> CmId::Adopt(std::shared_ptr<const CmLibrary> library,
                                                  rdma_cm_id* id) {
  std::unique_ptr<CmId> adopted(new CmId(std::move(library)));
  adopted->id_ = id;
  RDMAD_RETURN_IF_ERROR(adopted->OpenEvents());
  if (adopted->library_->migrate_id(id, adopted->events_) != 0) {
    return ErrnoError(errno, "rdma_migrate_id");
  }
  return adopted;
}

CmId::~CmId() {
  if (id_ != nullptr) library_->destroy_id(id_);
  if (events_ != nullptr) library_->destroy_event_channel(events_);
}

absl::Status CmId::OpenEvents() {
  events_ = library_->create_event_channel();
  if (events_ == nullptr) return ErrnoError(errno, "rdma_create_event_channel");
  return MakeNonBlocking(events_->fd);
}

absl::Status CmId::SetTrafficClass(uint8_t traffic_class) const {
  const int rc = library_->set_option(id_, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &traffic_class,
                                      sizeof(traffic_class));
  return rc == 0 ? absl::OkStatus() : ErrnoError(errno, "rdma_set_option");
}

absl::Status CmId::Await(rdma_cm_event_type expected, absl::Duration timeout) const {
  pollfd ready = {.fd = fd(), .events = POLLIN};
  if (poll(&ready, 1, static_cast<int>(absl::ToInt64Milliseconds(timeout))) == 0) {
    return Diagnose(
        Problem::kNoResponse,
        DeadlineExceeded("no %s within %s", library_->event_str(expected), FormatSeconds(timeout)));
  }
  rdma_cm_event* event = nullptr;
  if (library_->get_cm_event(events_, &event) != 0) return ErrnoError(errno, "rdma_get_cm_event");
  const rdma_cm_event_type type = event->event;
  const int status = event->status;
  library_->ack_cm_event(event);
  return type == expected ? absl::OkStatus() : ExplainEvent(*library_, type, status);
}

}  // namespace rdmad::verbs
