#include "transports/discovery/verbs_library.h"

#include <fcntl.h>

#include <cerrno>

#include "common/dynamic_library.h"
#include "transports/finding.h"

namespace rdmad::verbs {

absl::StatusOr<std::shared_ptr<const Library>> Library::Load() {
  DynamicLibrary file("libibverbs.so.1");
  const auto bind = [&](auto& function, const char* name, const char* version = "IBVERBS_1.1") {
    file.Bind(function, name, version);
  };
  auto library = std::make_shared<Library>();
  bind(library->get_device_list, "ibv_get_device_list");
  bind(library->free_device_list, "ibv_free_device_list");
  bind(library->open_device, "ibv_open_device");
  bind(library->close_device, "ibv_close_device");
  bind(library->query_device, "ibv_query_device");
  bind(library->query_port, "ibv_query_port");
  bind(library->query_gid, "ibv_query_gid");
  bind(library->query_pkey, "ibv_query_pkey");
  bind(library->get_async_event, "ibv_get_async_event");
  bind(library->ack_async_event, "ibv_ack_async_event");
  bind(library->alloc_pd, "ibv_alloc_pd");
  bind(library->dealloc_pd, "ibv_dealloc_pd");
  bind(library->reg_mr, "ibv_reg_mr");
  bind(library->dereg_mr, "ibv_dereg_mr");
  bind(library->create_comp_channel, "ibv_create_comp_channel", "IBVERBS_1.0");
  bind(library->destroy_comp_channel, "ibv_destroy_comp_channel", "IBVERBS_1.0");
  bind(library->create_cq, "ibv_create_cq");
  bind(library->destroy_cq, "ibv_destroy_cq");
  bind(library->get_cq_event, "ibv_get_cq_event");
  bind(library->ack_cq_events, "ibv_ack_cq_events");
  bind(library->create_qp, "ibv_create_qp");
  bind(library->modify_qp, "ibv_modify_qp");
  bind(library->destroy_qp, "ibv_destroy_qp");
  bind(library->wc_status_str, "ibv_wc_status_str");
  bind(library->event_type_str, "ibv_event_type_str");
  bind(library->port_state_str, "ibv_port_state_str");
  RDMAD_RETURN_IF_ERROR(Diagnose(Problem::kVerbsLibraryMissing, file.status()));

  // Bind the optional symbols oldest first, because nothing is bound after a missing symbol.
  void (*came_with_relaxed_ordering)() = nullptr;
  bind(came_with_relaxed_ordering, "ibv_reg_mr_iova2", "IBVERBS_1.8");
  library->knows_relaxed_ordering = came_with_relaxed_ordering != nullptr;
  bind(library->query_gid_ex, "_ibv_query_gid_ex", "IBVERBS_1.11");
  bind(library->reg_dmabuf_mr, "ibv_reg_dmabuf_mr", "IBVERBS_1.12");
  return library;
}

absl::StatusOr<DeviceList> DeviceList::Get(const Library& library) {
  int count = 0;
  ibv_device** devices = library.get_device_list(&count);
  // ENOSYS means a kernel with no RDMA support, which counts as having no device.
  if (devices == nullptr && errno != ENOSYS) return ErrnoError(errno, "ibv_get_device_list");
  return DeviceList({devices, library.free_device_list}, static_cast<size_t>(count));
}

absl::StatusOr<Handle<ibv_context>> OpenContext(const Library& library, const std::string& name) {
  RDMAD_ASSIGN_OR_RETURN(const DeviceList list, DeviceList::Get(library));
  for (ibv_device* device : list.devices()) {
    if (device->name != name) continue;
    Handle<ibv_context> context(library.open_device(device), library.close_device);
    if (context != nullptr) return context;
    const int error = errno;
    const bool denied = error == EACCES || error == EPERM;
    return Diagnose(denied ? Problem::kDeviceNodeDenied : Problem::kUnexpected,
                    ErrnoError(error, "ibv_open_device"));
  }
  return Unavailable("libibverbs no longer lists it");
}

absl::Status MakeNonBlocking(int fd) {
  const int flags = fcntl(fd, F_GETFL);
  if (flags < 0 || fcntl(fd, F_SETFL, flags | O_NONBLOCK) != 0) return ErrnoError(errno, "fcntl");
  return absl::OkStatus();
}

}  // namespace rdmad::verbs
