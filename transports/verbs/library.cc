#include "transports/verbs/library.h"

#include <dlfcn.h>
#include <fcntl.h>

#include <cerrno>

#include "common/status.h"

namespace rdmad::verbs {

absl::StatusOr<std::shared_ptr<const Library>> Library::Load() {
  // Never closed: providers keep global state that does not survive an unload.
  void* handle = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    return NotFound("libibverbs did not load (%s); install libibverbs1 and ibverbs-providers",
                    dlerror());  // NOLINT(concurrency-mt-unsafe): glibc keeps it per thread.
  }

  // Most functions also exist in an older version with other structs, so each is asked for by
  // the version that matches the header.
  absl::Status status;
  const auto bind = [&]<typename Function>(Function*& function, const char* name,
                                           const char* version = "IBVERBS_1.1") {
    function = reinterpret_cast<Function*>(dlvsym(handle, name, version));
    if (function != nullptr) return;
    status.Update(FailedPrecondition("libibverbs lacks %s@%s; upgrade rdma-core", name, version));
  };
  auto library = std::make_shared<Library>();
  bind(library->get_device_list, "ibv_get_device_list");
  bind(library->free_device_list, "ibv_free_device_list");
  bind(library->open_device, "ibv_open_device");
  bind(library->close_device, "ibv_close_device");
  bind(library->query_device, "ibv_query_device");
  bind(library->query_port, "ibv_query_port");
  bind(library->query_gid, "ibv_query_gid");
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
  RDMAD_RETURN_IF_ERROR(status);
  return library;
}

absl::Status MakeNonBlocking(int fd) {
  const int flags = fcntl(fd, F_GETFL);
  if (flags < 0 || fcntl(fd, F_SETFL, flags | O_NONBLOCK) != 0) return ErrnoError(errno, "fcntl");
  return absl::OkStatus();
}

}  // namespace rdmad::verbs
