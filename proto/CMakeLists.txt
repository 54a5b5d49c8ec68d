rdmad_proto(rdmad_api ROOT "${CMAKE_CURRENT_SOURCE_DIR}" FILE rdmad/v1/daemon.proto)
