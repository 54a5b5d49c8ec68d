rdmad_library(rdmad_transports
  SOURCES
    probe.cc segment.cc
    tcp/grant_table.cc tcp/read_stream.cc tcp/server.cc tcp/socket.cc tcp/tcp_transport.cc
    verbs/device.cc verbs/gid.cc verbs/library.cc verbs/queue_pair.cc verbs/read_queue.cc
    verbs/verbs_transport.cc
  DEPS rdmad_common absl::flat_hash_map ${CMAKE_DL_LIBS})
target_include_directories(rdmad_transports SYSTEM PUBLIC "${VERBS_INCLUDE_DIR}")
