#pragma once

#include <infiniband/verbs.h>

#include <memory>
#include <span>
#include <string>

#include "absl/status/statusor.h"

namespace rdmad::verbs {

// libibverbs, loaded at run time. Posting and polling are inline in its header, and need no symbol.
struct Library {
  static absl::StatusOr<std::shared_ptr<const Library>> Load();

  decltype(&ibv_get_device_list) get_device_list;
  decltype(&ibv_free_device_list) free_device_list;
  decltype(&ibv_open_device) open_device;
  decltype(&ibv_close_device) close_device;
  decltype(&ibv_query_device) query_device;
  int (*query_port)(ibv_context*, uint8_t, ibv_port_attr*);  // The header makes this a macro.
  decltype(&ibv_query_gid) query_gid;
  decltype(&_ibv_query_gid_ex) query_gid_ex;  // Null before rdma-core 32.
  decltype(&ibv_query_pkey) query_pkey;
  decltype(&ibv_get_async_event) get_async_event;
  decltype(&ibv_ack_async_event) ack_async_event;
  decltype(&ibv_alloc_pd) alloc_pd;
  decltype(&ibv_dealloc_pd) dealloc_pd;
  ibv_mr* (*reg_mr)(ibv_pd*, void*, size_t, int);  // Also a macro in the header.
  decltype(&ibv_reg_dmabuf_mr) reg_dmabuf_mr;      // Null before rdma-core 34.
  decltype(&ibv_dereg_mr) dereg_mr;
  decltype(&ibv_create_comp_channel) create_comp_channel;
  decltype(&ibv_destroy_comp_channel) destroy_comp_channel;
  decltype(&ibv_create_cq) create_cq;
  decltype(&ibv_destroy_cq) destroy_cq;
  decltype(&ibv_get_cq_event) get_cq_event;
  decltype(&ibv_ack_cq_events) ack_cq_events;
  decltype(&ibv_create_qp) create_qp;
  decltype(&ibv_modify_qp) modify_qp;
  decltype(&ibv_destroy_qp) destroy_qp;
  decltype(&ibv_wc_status_str) wc_status_str;
  decltype(&ibv_event_type_str) event_type_str;
  decltype(&ibv_port_state_str) port_state_str;

  // Whether IBV_ACCESS_RELAXED_ORDERING is safe to pass. From rdma-core 28 on, registration drops
  // the flag if the kernel lacks it, instead of failing.
  bool knows_relaxed_ordering = false;
};

// Owns one verbs object. Declare a parent's handle before its children's.
template <typename T>
using Handle = std::unique_ptr<T, int (*)(T*)>;

class DeviceList {
 public:
  static absl::StatusOr<DeviceList> Get(const Library& library);

  std::span<ibv_device* const> devices() const { return {list_.get(), count_}; }

 private:
  using List = std::unique_ptr<ibv_device*, void (*)(ibv_device**)>;
  DeviceList(List list, size_t count) : list_(std::move(list)), count_(count) {}

  List list_;
  size_t count_;
};

absl::StatusOr<Handle<ibv_context>> OpenContext(const Library& library, const std::string& name);

// Makes reads of an event descriptor fail with EAGAIN instead of waiting.
absl::Status MakeNonBlocking(int fd);

}  // namespace rdmad::verbs
