find_package(GTest REQUIRED)
find_package(benchmark REQUIRED)
include(GoogleTest)

# rdmad_test(NAME SOURCES ... DEPS ...)
function(rdmad_test name)
  rdmad_program(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST NO_PRETTY_VALUES PROPERTIES TIMEOUT 300)
endfunction()

rdmad_library(rdmad_test_weights SOURCES support/rank_weights.cc DEPS rdmad_client)
target_compile_options(rdmad_test_weights PRIVATE -O3) # To vectorise its loops.
rdmad_library(rdmad_test_moe SOURCES support/moe_model.cc DEPS rdmad_api rdmad_kernels)
rdmad_library(rdmad_sim_gpu SOURCES sim/sim_gpu.cc DEPS rdmad_transports)
rdmad_library(rdmad_sim
  SOURCES sim/sim_client.cc sim/sim_cluster.cc sim/sim_network.cc
    sim/sim_runtime.cc sim/sim_transport.cc
  DEPS rdmad_daemon_api rdmad_sim_gpu rdmad_test_weights)

rdmad_test(common_test SOURCES common/common_test.cc common/socket_owner_test.cc DEPS rdmad_common)
rdmad_test(kernels_test
  SOURCES
    kernels/cast_test.cc kernels/checksum_test.cc kernels/copy_test.cc kernels/delta_test.cc
    kernels/digest_test.cc kernels/fp8_test.cc kernels/hashed_write_test.cc kernels/overlap_test.cc
  DEPS rdmad_kernels)
set_source_files_properties(kernels/checksum_test.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON) # It configures xxHash.
rdmad_test(transports_test
  SOURCES transports/conformance_test.cc transports/gid_test.cc transports/real_ports.cc
    transports/certificates.cc transports/progress_test.cc transports/region_cache_test.cc
    transports/ring_queue_test.cc transports/tls_test.cc
  DEPS rdmad_sim)
# It needs a modelled host, so tests/hardware/test_efa.py runs it.
rdmad_program(efa_test SOURCES transports/efa_test.cc
  DEPS rdmad_transports GTest::gmock GTest::gtest_main nlohmann_json::nlohmann_json)
target_compile_options(efa_test PRIVATE -O0)
rdmad_test(planner_test
  SOURCES daemon/commit_checks_test.cc daemon/manifest_test.cc daemon/match_test.cc daemon/plan_test.cc
  DEPS rdmad_client rdmad_daemon_plan)
rdmad_test(routing_test 
  SOURCES daemon/delta_policy_test.cc daemon/pairing_test.cc daemon/proximity_test.cc daemon/striper_test.cc
  DEPS rdmad_daemon_pull)
rdmad_test(disk_test SOURCES daemon/disk_test.cc DEPS rdmad_daemon_archive)
rdmad_test(actor_test SOURCES daemon/actor_test.cc DEPS rdmad_sim)
rdmad_test(sim_test
  SOURCES
    sim/address_test.cc sim/arrangement_test.cc sim/damage_test.cc sim/growth_test.cc
    sim/catalog_test.cc sim/commit_test.cc sim/delta_test.cc sim/lives_test.cc sim/outage_test.cc
    sim/fairness_test.cc sim/gpu_test.cc sim/maxima_test.cc sim/memory_test.cc sim/pin_test.cc
    sim/relay_test.cc sim/sharing_test.cc sim/subscription_test.cc sim/transfer_test.cc
  DEPS rdmad_sim)
rdmad_library(rdmad_storm SOURCES sim/faults.cc sim/jobs.cc sim/storm.cc DEPS rdmad_sim)
rdmad_program(storm SOURCES sim/storm_main.cc DEPS rdmad_storm)
foreach(first IN ITEMS 0 250)
  add_test(NAME Storm.SeedsFrom${first} COMMAND storm 250 ${first})
  set_tests_properties(Storm.SeedsFrom${first} PROPERTIES TIMEOUT 900)
endforeach()

rdmad_library(rdmad_fuzz_targets
  SOURCES
    fuzz/document_targets.cc fuzz/file_targets.cc fuzz/node_targets.cc fuzz/port_targets.cc
    fuzz/text_targets.cc
  DEPS rdmad_checkpoint rdmad_daemon_config rdmad_pem rdmad_sim)
target_compile_definitions(rdmad_fuzz_targets
  PRIVATE RDMAD_STORE_FIXTURE="${CMAKE_CURRENT_SOURCE_DIR}/system/store_format_1")
rdmad_test(fuzz_test SOURCES fuzz/fuzz_test.cc DEPS rdmad_fuzz_targets)

# Not built by default: the first needs Clang, and the second is meant for an installed rdmad.
rdmad_program(fuzzer SOURCES fuzz/fuzzer.cc DEPS rdmad_fuzz_targets)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
rdmad_program(consumer SOURCES packages/consumer/consumer.cc DEPS rdmad_client)
set_target_properties(consumer fuzzer PROPERTIES EXCLUDE_FROM_ALL ON)

rdmad_test(client_test
  SOURCES client/client_test.cc client/fork_test.cc client/rpc_channel_test.cc
  DEPS rdmad_test_weights)
add_dependencies(client_test rdmad)

# These have no loops of their own worth optimising, so their time would all go to the compiler.
foreach(name IN ITEMS actor_test client_test common_test disk_test fuzz_test rdmad_fuzz_targets routing_test sim_test)
  target_compile_options(${name} PRIVATE -O0)
endforeach()

# Preloaded into real programs, this models hardware that we lack.
add_library(rdma_doubles SHARED
  doubles/efa_hmem.cc doubles/gpu_ledger.cc doubles/gpu_space.cc doubles/host.cc
  doubles/rdmacm.cc doubles/registration.cc doubles/system.cc
  doubles/verbs_device.cc doubles/verbs_queues.cc doubles/verbs_reads.cc doubles/wire.cc)
target_include_directories(rdma_doubles SYSTEM PRIVATE ${RDMA_INCLUDE_DIRS})
target_link_libraries(rdma_doubles PRIVATE rdmad_settings nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
target_link_options(rdma_doubles PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/doubles/symbols.map")

add_library(efa_double SHARED
  doubles/efa_completions.cc doubles/efa_device.cc doubles/efa_queues.cc doubles/efa_wire.cc)
target_include_directories(efa_double SYSTEM PRIVATE ${RDMA_INCLUDE_DIRS})
target_link_libraries(efa_double PRIVATE rdma_doubles rdmad_settings ${CMAKE_DL_LIBS})

add_library(stalled_disk SHARED doubles/stalled_disk.cc)
target_link_libraries(stalled_disk PRIVATE rdmad_settings)
add_library(late_openssl SHARED doubles/late_openssl.cc)
target_link_libraries(late_openssl PRIVATE rdmad_settings OpenSSL::Crypto)
set_target_properties(efa_double rdma_doubles stalled_disk late_openssl
  PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
if(RDMAD_SANITIZE)  # They are also preloaded into Python, which has no sanitizer's runtime.
  foreach(name IN ITEMS efa_double rdma_doubles stalled_disk late_openssl)
    target_compile_options(${name} PRIVATE -fno-sanitize=all)
    target_link_options(${name} PRIVATE -fno-sanitize=all)
  endforeach()
endif()

if(RDMAD_HAS_CUDA)
  target_sources(rdma_doubles PRIVATE doubles/cuda_device.cc doubles/cuda_memory.cc doubles/cuda_streams.cc)
  rdmad_test(gpu_test SOURCES gpu/delta_test.cc gpu/fp8_test.cc gpu/kernel_test.cc gpu/stream_test.cc DEPS rdmad_client)
  add_dependencies(gpu_test rdmad)
  foreach(name IN ITEMS gpu_test rdma_doubles)
    target_include_directories(${name} SYSTEM PRIVATE "${RDMAD_CUDA_INCLUDE_DIR}")
  endforeach()
endif()

# The system tests, which pytest runs, drive this.
rdmad_program(puppet SOURCES support/puppet.cc DEPS rdmad_test_weights)

rdmad_program(gpu_bench SOURCES bench/gpu.cc DEPS rdmad_daemon_plan rdmad_test_weights nlohmann_json::nlohmann_json)

add_library(grpc_for_tsan OBJECT support/grpc_for_tsan.cc)
target_link_libraries(grpc_for_tsan PRIVATE rdmad_settings PkgConfig::grpc)
if(RDMAD_SANITIZE MATCHES thread)
  target_link_libraries(rdmad PRIVATE grpc_for_tsan)
endif()

if(RDMAD_SANITIZE)
  return() # The rest only measures, or breaks the product on purpose.
endif()

rdmad_test(limits_test
  SOURCES limits/node_test.cc limits/planning_test.cc limits/queues_test.cc
  DEPS rdmad_sim PkgConfig::grpc)
rdmad_program(efa_crowd SOURCES support/efa_crowd.cc
  DEPS rdmad_daemon_catalog rdmad_daemon_fabric rdmad_wire_grpc)
foreach(name IN ITEMS efa_crowd limits_test)
  target_compile_options(${name} PRIVATE -O0)
endforeach()

include(sim/planted_bugs.cmake)
include(transports/instant_verbs.cmake)

rdmad_program(scale_sim
  SOURCES
    sim/scale/bounds.cc sim/scale/charged_movement.cc sim/scale/datacentre.cc sim/scale/machine.cc
    sim/scale/main.cc sim/scale/rails.cc sim/scale/stamps.cc sim/scale/threads.cc
    sim/scale/timeline.cc sim/scale/weight_sync.cc
  DEPS rdmad_daemon_api rdmad_sim_gpu rdmad_test_moe nlohmann_json::nlohmann_json)
add_test(NAME Scale.ASmallFanOutDeliversEverything COMMAND scale_sim fan-out layers=2 nodes=3 replica=1 steps=2)

rdmad_program(workload_bench SOURCES bench/workload.cc DEPS rdmad_test_weights nlohmann_json::nlohmann_json)
rdmad_program(ceilings_bench SOURCES bench/ceilings.cc DEPS rdmad_kernels rdmad_transports nlohmann_json::nlohmann_json)
rdmad_program(cipher_bench SOURCES bench/cipher.cc DEPS rdmad_pem)
rdmad_program(round_trip_bench SOURCES bench/round_trip.cc DEPS rdmad_api_grpc rdmad_common)
rdmad_program(kernels_bench SOURCES bench/kernels.cc DEPS rdmad_kernels benchmark::benchmark_main)
rdmad_program(planner_bench SOURCES bench/planner.cc DEPS rdmad_sim rdmad_test_moe nlohmann_json::nlohmann_json)
add_custom_target(benchmarks DEPENDS
  ceilings_bench cipher_bench kernels_bench planner_bench puppet rdma_doubles round_trip_bench scale_sim
  verbs_bench workload_bench)
