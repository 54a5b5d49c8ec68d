rdmad_library(rdmad_client
  SOURCES
    client.cc client_state.cc connection.cc contents.cc copies.cc follower.cc fork_safety.cc
    fp8_shards.cc grpc_format.cc history.cc http2_client.cc http2_session.cc identity.cc
    inquiries.cc install.cc interruption.cc keepers.cc local_shards.cc mapped_segment.cc
    pending_commit.cc place.cc quantiser.cc release_queue.cc rpc_channel.cc segment_mapper.cc
    shard_set.cc snapshot.cc staged_pull.cc streamed_push.cc ties.cc verification.cc views.cc wants.cc
  DEPS rdmad_api rdmad_gpu PkgConfig::nghttp2)
target_include_directories(rdmad_client PUBLIC include)
add_library(rdmad::client ALIAS rdmad_client)

# What rdmactl reads.
rdmad_library(rdmad_checkpoint
  SOURCES
    rdmactl/checkpoint.cc rdmactl/dcp_sharding.cc rdmactl/file_series.cc rdmactl/input_file.cc
    rdmactl/model_folder.cc rdmactl/sharding.cc rdmactl/store_records.cc
  DEPS rdmad_client rdmad_safetensors)

rdmad_program(rdmactl
  SOURCES
    rdmactl/admin_commands.cc rdmactl/certs_command.cc rdmactl/diff_command.cc
    rdmactl/gpu_output.cc rdmactl/main.cc rdmactl/protection_output.cc
    rdmactl/network_commands.cc rdmactl/network_output.cc rdmactl/output_file.cc
    rdmactl/private_daemon.cc rdmactl/terminal.cc rdmactl/timeline_command.cc rdmactl/top_command.cc
    rdmactl/transfer_commands.cc rdmactl/version_commands.cc
  DEPS rdmad_checkpoint rdmad_pem CLI11::CLI11)

rdmad_program(rdmad-example SOURCES examples/reshard.cc DEPS rdmad::client)

# What is installed. It exports the public classes and nothing else.
add_library(rdmad_shared SHARED $<TARGET_OBJECTS:rdmad_client>)
target_link_libraries(rdmad_shared
  PRIVATE rdmad_api rdmad_gpu PkgConfig::nghttp2
  INTERFACE absl::span absl::statusor absl::strings absl::time)
target_compile_features(rdmad_shared INTERFACE cxx_std_17)
target_link_options(rdmad_shared PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
set_target_properties(rdmad_shared PROPERTIES
  OUTPUT_NAME rdmad EXPORT_NAME client VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
