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

CmChannel::CmChannel(std::shared_ptr<const CmLibrary> library)
    : library_(std::move(library)),
      channel_(library_->create_event_channel(), library_->destroy_event_channel) {}

absl::StatusOr<std::shared_ptr<const CmChannel>> CmChannel::Open(
    std::shared_ptr<const CmLibrary> library) {
  std::unique_ptr<const CmChannel> made(new CmChannel(std::move(library)));
  if (made->get() == nullptr) {
    return Diagnose(Problem::kRdmaCmMissing, ErrnoError(errno, "rdma_create_event_channel"));
  }
  RDMAD_RETURN_IF_ERROR(MakeNonBlocking(made->get()->fd));
  return made;
}

absl::StatusOr<std::unique_ptr<CmId>> CmId::Create(std::shared_ptr<const CmChannel> channel) {
  rdma_cm_id* id = nullptr;
  if (channel->library()->create_id(channel->get(), &id, nullptr, RDMA_PS_TCP) != 0) {
    return ErrnoError(errno, "rdma_create_id");
  }
  return std::make_unique<CmId>(std::move(channel), id);
}

CmId::~CmId() { library()->destroy_id(id_); }

absl::Status CmId::MoveTo(std::shared_ptr<const CmChannel> channel) {
  if (library()->migrate_id(id_, channel->get()) != 0) return ErrnoError(errno, "rdma_migrate_id");
  channel_ = std::move(channel);
  return absl::OkStatus();
}

absl::Status CmId::SetTrafficClass(uint8_t traffic_class) const {
  const int rc = library()->set_option(id_, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &traffic_class,
                                       sizeof(traffic_class));
  return rc == 0 ? absl::OkStatus() : ErrnoError(errno, "rdma_set_option");
}

absl::Status CmId::Await(rdma_cm_event_type expected, absl::Duration timeout) const {
  pollfd ready = {.fd = fd(), .events = POLLIN};
  if (poll(&ready, 1, static_cast<int>(absl::ToInt64Milliseconds(timeout))) == 0) {
    return Diagnose(Problem::kNoResponse,
                    DeadlineExceeded("no %s within %s", library()->event_str(expected),
                                     FormatSeconds(timeout)));
  }
  rdma_cm_event* event = nullptr;
  if (library()->get_cm_event(channel_->get(), &event) != 0)
    return ErrnoError(errno, "rdma_get_cm_event");
  const rdma_cm_event_type type = event->event;
  const int status = event->status;
  library()->ack_cm_event(event);
  return type == expected ? absl::OkStatus() : ExplainEvent(*library(), type, status);
}

}  // namespace rdmad::verbs
