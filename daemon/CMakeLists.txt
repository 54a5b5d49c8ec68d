rdmad_proto(rdmad_wire ROOT "${PROJECT_SOURCE_DIR}" FILE daemon/wire/peer.proto)

rdmad_library(rdmad_actor
  SOURCES actor/mailbox.cc actor/supervisor.cc actor/thread_runtime.cc log.cc
  DEPS rdmad_common spdlog::spdlog)

# Pure functions from layouts to plans.
rdmad_library(rdmad_planning
  SOURCES
    planner/layout.cc planner/manifest.cc planner/match.cc planner/part_layout.cc planner/piece.cc
    planner/plan.cc planner/replicas.cc planner/tiling.cc
  DEPS rdmad_api rdmad_kernels rdmad_wire)

# The actors. No gRPC, sockets or threads, so that they also run in the simulation.
rdmad_library(rdmad_node
  SOURCES
    catalog/built_in_store.cc catalog/catalog.cc catalog/catalog_host.cc catalog/group_record.cc
    catalog/keys.cc catalog/mirror.cc catalog/model_record.cc
    local_api.cc network/peer_calls.cc node.cc planner/planner.cc
    push/committer.cc push/push.cc push/pushes.cc
    store/documents.cc store/memory.cc store/versions.cc
    transfer/description.cc transfer/device.cc transfer/fabric.cc transfer/fetch.cc
    transfer/link.cc transfer/pack_pool.cc transfer/rail_search.cc transfer/scheduler.cc
    transfer/stage.cc transfer/staging.cc transfer/staging_cache.cc transfer/subscription.cc
    transfer/supplier.cc transfer/version_search.cc
  DEPS rdmad_actor rdmad_planning rdmad_transports)

rdmad_library(rdmad_config
  SOURCES config/host_facts.cc config/options.cc config/settings.cc config/toml_file.cc
  DEPS rdmad_actor CLI11::CLI11 tomlplusplus::tomlplusplus)

rdmad_program(rdmad
  SOURCES
    daemon.cc main.cc
    edge/grpc_network.cc edge/grpc_server.cc edge/session_server.cc edge/socket_claim.cc
  DEPS rdmad_api_grpc rdmad_config rdmad_node rdmad_wire_grpc "${GRPC_REFLECTION_LIBRARY}")
