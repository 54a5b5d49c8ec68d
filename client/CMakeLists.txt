# Each folder is a library and a namespace, and uses only those on lower rows:
#
#   client.cc        the public classes
#   push/  pull/     one folder for each job
#   session/         the connection to the daemon, and what it lends
#   tensors/         the caller's memory, and copies to and from it
#   process/         forks and interruptions

rdmad_library(rdmad_client_process
  SOURCES
    process/fork_safety.cc process/interruption.cc
  DEPS rdmad_common)

rdmad_library(rdmad_client_tensors
  SOURCES
    tensors/copies.cc tensors/fp8_shards.cc tensors/local_shards.cc tensors/place.cc
    tensors/shard_set.cc tensors/ties.cc
  DEPS rdmad_api rdmad_client_process rdmad_gpu)
target_include_directories(rdmad_client_tensors PUBLIC include)

rdmad_library(rdmad_client_session
  SOURCES
    session/client_state.cc session/connection.cc session/contents.cc session/grpc_format.cc
    session/history.cc session/http2_client.cc session/http2_session.cc session/inquiries.cc
    session/keepers.cc session/mapped_segment.cc session/pending_commit.cc session/release_queue.cc
    session/rpc_channel.cc session/segment_mapper.cc
  DEPS rdmad_client_tensors PkgConfig::nghttp2)

rdmad_library(rdmad_client_push
  SOURCES
    push/cut_parts.cc push/fp8_pass.cc push/identity.cc push/part_writer.cc push/pooled_maxima.cc
    push/quantiser.cc push/snapshot.cc push/streamed_push.cc
  DEPS rdmad_client_session)

rdmad_library(rdmad_client_pull
  SOURCES
    pull/destination.cc pull/follower.cc pull/install.cc pull/staged_memory.cc
    pull/staged_pull.cc pull/verification.cc pull/views.cc pull/wants.cc pull/window.cc
  DEPS rdmad_client_session)

rdmad_library(rdmad_client SOURCES client.cc DEPS rdmad_client_push rdmad_client_pull)
add_library(rdmad::client ALIAS rdmad_client)

# What rdmactl reads.
rdmad_library(rdmad_checkpoint
  SOURCES
    rdmactl/checkpoint.cc rdmactl/dcp_sharding.cc rdmactl/file_series.cc rdmactl/input_file.cc
    rdmactl/model_config.cc rdmactl/model_folder.cc rdmactl/sharding.cc rdmactl/store_records.cc
  DEPS rdmad_client rdmad_safetensors)

rdmad_program(rdmactl
  SOURCES
    rdmactl/admin_commands.cc rdmactl/certs_command.cc rdmactl/diff_command.cc
    rdmactl/gpu_output.cc rdmactl/main.cc rdmactl/output_folder.cc rdmactl/protection_output.cc
    rdmactl/network_commands.cc rdmactl/network_output.cc rdmactl/output_file.cc
    rdmactl/private_daemon.cc rdmactl/terminal.cc rdmactl/timeline_command.cc rdmactl/top_command.cc
    rdmactl/transfer_commands.cc rdmactl/version_commands.cc
  DEPS rdmad_checkpoint rdmad_pem CLI11::CLI11)

rdmad_program(rdmad-example SOURCES examples/reshard.cc DEPS rdmad::client)

# What is installed. It exports the public classes and nothing else.
add_library(rdmad_shared SHARED $<TARGET_OBJECTS:rdmad_client>)
target_link_libraries(rdmad_shared
  PRIVATE rdmad_client_push rdmad_client_pull
  INTERFACE absl::span absl::statusor absl::strings absl::time)
target_compile_features(rdmad_shared INTERFACE cxx_std_17)
target_link_options(rdmad_shared PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
set_target_properties(rdmad_shared PROPERTIES
  OUTPUT_NAME rdmad EXPORT_NAME client VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
