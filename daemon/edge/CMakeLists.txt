# gRPC, sockets and HTTP.
rdmad_layer(
  SOURCES
    capacity.cc control_port.cc grpc_etcd.cc grpc_log.cc grpc_network.cc grpc_security.cc
    grpc_server.cc metrics_server.cc peer_channel.cc prometheus.cc service_manager.cc
    session_server.cc socket_claim.cc tls_folder.cc
  USES actor api base config memory metrics rpc wire
  DEPS
    rdmad_api_grpc rdmad_health_grpc rdmad_pem rdmad_wire_grpc PkgConfig::microhttpd
    PkgConfig::prometheus "${GRPC_REFLECTION_LIBRARY}")

# Debian 12 has gRPC 1.51, and the wheel has a current release.
if(grpc_VERSION VERSION_GREATER_EQUAL 1.63)
  target_compile_definitions(rdmad_daemon_edge PRIVATE RDMAD_GRPC_CREDENTIALS_WRAP_C)
endif()
if(grpc_VERSION VERSION_GREATER_EQUAL 1.65)
  target_compile_definitions(rdmad_daemon_edge PRIVATE RDMAD_GRPC_LOGS_THROUGH_ABSEIL)
  target_link_libraries(rdmad_daemon_edge
    PRIVATE absl::log_globals absl::log_initialize absl::log_sink_registry)
endif()
