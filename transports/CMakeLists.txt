rdmad_library(rdmad_transports
  SOURCES
    child_trial.cc finding.cc gpu_probe.cc pin_ledger.cc probe.cc region_cache.cc
    region_limits.cc segment.cc source_channel.cc
    discovery/device_filter.cc discovery/family.cc discovery/inventory.cc discovery/sysfs.cc
    discovery/verbs_library.cc
    disk/disk_transport.cc disk/files.cc
    libfabric/addresses.cc libfabric/endpoint.cc libfabric/environment.cc libfabric/libfabric_transport.cc
    libfabric/library.cc libfabric/port.cc libfabric/progress.cc libfabric/read_queue.cc
    libfabric/reader.cc libfabric/registration.cc libfabric/server.cc libfabric/sessions.cc
    tcp/grant_table.cc tcp/read_stream.cc tcp/server.cc tcp/socket.cc tcp/stream.cc
    tcp/tcp_transport.cc tcp/tls.cc tcp/tls_stream.cc
    verbs/cm_connector.cc verbs/cm_library.cc verbs/completion_watcher.cc verbs/device.cc
    verbs/direct_connector.cc verbs/domain.cc verbs/event_watcher.cc verbs/gid.cc verbs/partition.cc verbs/port_description.cc
    verbs/queue_pair.cc verbs/read_queue.cc verbs/verbs_transport.cc
    tcp/own_user.cc
  DEPS rdmad_gpu rdmad_pem absl::cord absl::flat_hash_map OpenSSL::SSL)
target_include_directories(rdmad_transports SYSTEM PUBLIC ${RDMA_INCLUDE_DIRS})
