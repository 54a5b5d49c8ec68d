rdmad_library(rdmad_common
  SOURCES
    check.cc descriptor_message.cc host_port.cc mapping.cc names.cc page_tables.cc poller.cc random.cc status.cc
    text.cc thread_pool.cc unique_fd.cc units.cc unix_socket.cc version.cc
    descriptors.cc listener.cc socket_owner.cc
  DEPS
    absl::any_invocable absl::flat_hash_map absl::function_ref absl::status absl::statusor
    absl::str_format absl::strings absl::time Threads::Threads ${CMAKE_DL_LIBS})
set_source_files_properties(version.cc PROPERTIES
  COMPILE_DEFINITIONS RDMAD_VERSION="${PROJECT_VERSION}")

# Apart, so that the client library does not need OpenSSL's headers.
rdmad_library(rdmad_pem SOURCES pem.cc DEPS rdmad_common OpenSSL::Crypto)
