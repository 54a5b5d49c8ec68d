# gRPC, sockets and HTTP.
rdmad_layer(
  SOURCES
    capacity.cc control_port.cc grpc_etcd.cc grpc_network.cc grpc_security.cc grpc_server.cc
    metrics_server.cc peer_channel.cc prometheus.cc service_manager.cc session_server.cc
    socket_claim.cc tls_folder.cc
  USES actor api base config memory metrics rpc wire
  DEPS
    rdmad_api_grpc rdmad_health_grpc rdmad_pem rdmad_wire_grpc PkgConfig::microhttpd
    PkgConfig::prometheus "${GRPC_REFLECTION_LIBRARY}")
