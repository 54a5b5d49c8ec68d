# It takes the real library's name, so it gets a folder that only these programs search.
add_library(instant_verbs SHARED doubles/instant_verbs.cc)
target_include_directories(instant_verbs SYSTEM PRIVATE ${RDMA_INCLUDE_DIRS})
target_link_libraries(instant_verbs PRIVATE rdmad_settings)
target_link_options(instant_verbs PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/doubles/instant_verbs.map")
set_target_properties(instant_verbs PROPERTIES
  OUTPUT_NAME ibverbs SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/instant_verbs")

rdmad_library(rdmad_instant_reader
  SOURCES transports/heap_count.cc transports/instant_reader.cc
  DEPS instant_verbs rdmad_transports)
rdmad_test(allocation_test SOURCES transports/allocation_test.cc DEPS rdmad_instant_reader)
rdmad_program(verbs_bench SOURCES bench/verbs.cc DEPS rdmad_instant_reader rdmad_daemon_plan nlohmann_json::nlohmann_json)
