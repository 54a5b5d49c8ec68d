// Linked into programs that are built with TSan, which cannot see the locks of the distribution's
// gRPC. It tells TSan of the one order that gRPC promises: starting an operation comes before
// getting its tag from a completion queue.

#include <dlfcn.h>
#include <grpc/grpc.h>

extern "C" {
void AnnotateHappensBefore(const char* file, int line, const void* address);
void AnnotateHappensAfter(const char* file, int line, const void* address);
}

namespace {

template <auto kFunction, typename... Args>
auto CallGrpc(const char* name, Args... args) {
  return reinterpret_cast<decltype(kFunction)>(dlsym(RTLD_NEXT, name))(args...);
}

}  // namespace

grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops, void* tag,
                                      void* reserved) {
  AnnotateHappensBefore(__FILE__, __LINE__, tag);
  return CallGrpc<grpc_call_start_batch>("grpc_call_start_batch", call, ops, nops, tag, reserved);
}

grpc_call_error grpc_server_request_registered_call(grpc_server* server, void* registered_method,
                                                    grpc_call** call, gpr_timespec* deadline,
                                                    grpc_metadata_array* request_metadata,
                                                    grpc_byte_buffer** optional_payload,
                                                    grpc_completion_queue* cq_bound_to_call,
                                                    grpc_completion_queue* cq_for_notification,
                                                    void* tag) {
  AnnotateHappensBefore(__FILE__, __LINE__, tag);
  return CallGrpc<grpc_server_request_registered_call>(
      "grpc_server_request_registered_call", server, registered_method, call, deadline,
      request_metadata, optional_payload, cq_bound_to_call, cq_for_notification, tag);
}

grpc_event grpc_completion_queue_next(grpc_completion_queue* cq, gpr_timespec deadline,
                                      void* reserved) {
  const grpc_event event =
      CallGrpc<grpc_completion_queue_next>("grpc_completion_queue_next", cq, deadline, reserved);
  if (event.type == GRPC_OP_COMPLETE) AnnotateHappensAfter(__FILE__, __LINE__, event.tag);
  return event;
}
