rdmad_proto(rdmad_wire ROOT "${PROJECT_SOURCE_DIR}" FILE daemon/wire/peer.proto)
rdmad_proto(rdmad_stored ROOT "${PROJECT_SOURCE_DIR}" FILE daemon/disk/store.proto DEPS rdmad_wire)
rdmad_proto(rdmad_health ROOT "${PROJECT_SOURCE_DIR}" FILE daemon/wire/health.proto)
rdmad_proto(rdmad_etcd ROOT "${PROJECT_SOURCE_DIR}" FILE daemon/wire/etcd.proto)

rdmad_library(rdmad_actor
  SOURCES actor/admission.cc actor/mailbox.cc actor/supervisor.cc actor/thread_runtime.cc log.cc
  DEPS rdmad_common spdlog::spdlog)

# Pure functions from layouts to plans.
rdmad_library(rdmad_planning
  SOURCES
    planner/adapters.cc planner/commit_checks.cc planner/cuts.cc planner/family.cc planner/layout.cc
    planner/manifest.cc planner/match.cc planner/mismatch.cc planner/name_finder.cc
    planner/part_layout.cc planner/piece.cc planner/piece_list.cc planner/plan.cc
    planner/remainder.cc planner/replan.cc planner/replicas.cc planner/scales.cc planner/scaling.cc
    planner/tiling.cc planner/layout_text.cc planner/needs.cc planner/tile_index.cc
    planner/workspace.cc
  DEPS rdmad_api rdmad_kernels rdmad_wire)

# The rules for the catalog's records.
rdmad_library(rdmad_records
  SOURCES catalog/group_record.cc catalog/lives.cc catalog/model_record.cc
  DEPS rdmad_common rdmad_wire)

# The files of the store.
rdmad_library(rdmad_disk
  SOURCES
    disk/claim_file.cc disk/folder.cc disk/part_writer.cc disk/retention.cc disk/shard_reader.cc
    disk/version_reader.cc
  DEPS rdmad_planning rdmad_records rdmad_safetensors rdmad_stored rdmad_transports)

# The actors. No gRPC, sockets or threads, so that they also run in the simulation.
rdmad_library(rdmad_node
  SOURCES
    catalog/built_in_store.cc catalog/catalog.cc catalog/catalog_host.cc catalog/catalog_peers.cc
    catalog/consultation.cc catalog/keys.cc catalog/mirror.cc catalog/removals.cc catalog/roster.cc
    catalog/strays.cc
    delta/delta_policy.cc delta/rebuild.cc
    disk/archive.cc disk/deposit.cc disk/deposits.cc disk/keeper.cc disk/publication.cc
    disk/restorer.cc disk/store_claim.cc
    fabric/device.cc fabric/fabric.cc fabric/link.cc fabric/messages.cc fabric/pairing.cc
    fabric/peer_test.cc fabric/reports.cc fabric/route_sentence.cc fabric/trial.cc
    gpu/examination.cc gpu/gpus.cc gpu/ladder.cc gpu/movement.cc gpu/topology.cc
    monitor/monitor.cc monitor/timeline.cc
    network/encryption.cc network/peer_calls.cc network/reachability.cc network/testimony.cc
    planner/layout_source.cc planner/planner.cc
    push/committer.cc push/push.cc push/push_log.cc push/pushes.cc push/succession.cc
    relay/holding_board.cc relay/lines.cc relay/pace.cc relay/relay_desk.cc relay/relays.cc
    relay/replanning.cc
    store/arena.cc store/documents.cc store/gpu_allocation.cc store/memory.cc store/quotas.cc
    store/versions.cc
    transfer/description.cc transfer/fetch.cc transfer/install_watch.cc transfer/landing_pool.cc
    transfer/leg.cc transfer/local_copy.cc transfer/order.cc transfer/pin.cc transfer/rail_round.cc
    transfer/rail_setup.cc transfer/read_window.cc
    transfer/remote_lease.cc transfer/scheduler.cc transfer/slot_pool.cc transfer/source.cc
    transfer/stage.cc transfer/staging.cc transfer/staging_cache.cc transfer/store_round.cc
    transfer/striper.cc transfer/subscriber.cc transfer/supplier.cc transfer/throttle.cc
    transfer/version_choice.cc transfer/version_search.cc
    verify/digestion.cc verify/part_digests.cc
    listing.cc local_api.cc node.cc node_context.cc removal.cc
  DEPS rdmad_actor rdmad_disk PkgConfig::hwloc)

# The simulations link their own versions of these, so each needs an object file to itself.
set_source_files_properties(
  gpu/movement.cc push/push.cc push/succession.cc relay/pace.cc transfer/fetch.cc
  transfer/rail_round.cc transfer/version_choice.cc
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

rdmad_library(rdmad_etcd_store SOURCES catalog/etcd_store.cc DEPS rdmad_etcd rdmad_node)

rdmad_library(rdmad_config
  SOURCES
    config/etcd_url.cc config/host_facts.cc config/options.cc config/settings.cc config/toml_file.cc
    config/encryption.cc
    config/sharing.cc config/spelling.cc config/transports.cc
  DEPS rdmad_actor rdmad_transports rdmad_wire CLI11::CLI11 tomlplusplus::tomlplusplus)

rdmad_program(rdmad
  SOURCES
    daemon.cc lifetime.cc main.cc
    edge/capacity.cc edge/control_port.cc edge/peer_channel.cc
    edge/grpc_etcd.cc edge/grpc_network.cc edge/grpc_security.cc edge/grpc_server.cc
    edge/metrics_server.cc edge/service_manager.cc edge/session_server.cc edge/socket_claim.cc
    edge/tls_folder.cc monitor/prometheus.cc
  DEPS
    rdmad_api_grpc rdmad_config rdmad_etcd_store rdmad_health_grpc rdmad_node rdmad_pem rdmad_wire_grpc
    PkgConfig::microhttpd PkgConfig::prometheus "${GRPC_REFLECTION_LIBRARY}")
