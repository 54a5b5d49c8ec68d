rdmad_library(rdmad_kernels
  SOURCES
    box.cc cast.cc checksum.cc copy.cc delta.cc digest.cc dtype.cc fp8.cc fp8_layout.cc
    fp8_strip.cc hashed_write.cc overlap.cc stream_rows.cc tensor_names.cc xxh3_baseline.cc
  DEPS rdmad_common absl::flat_hash_set absl::inlined_vector absl::int128 absl::span PkgConfig::hwy)
target_include_directories(rdmad_kernels PUBLIC include)
target_include_directories(rdmad_kernels SYSTEM PRIVATE "${XXHASH_INCLUDE_DIR}")

# Several of these files configure xxHash or Highway for themselves.
set_target_properties(rdmad_kernels PROPERTIES UNITY_BUILD OFF)
set_source_files_properties(cast.cc fp8_strip.cc PROPERTIES COMPILE_OPTIONS -O3) # To vectorise their loops.

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(rdmad_kernels PRIVATE xxh3_avx2.cc xxh3_avx512.cc)
  set_source_files_properties(xxh3_avx2.cc PROPERTIES COMPILE_OPTIONS -mavx2)
  set_source_files_properties(xxh3_avx512.cc PROPERTIES COMPILE_OPTIONS -mavx512f)
endif()

rdmad_library(rdmad_safetensors SOURCES safetensors.cc DEPS rdmad_kernels nlohmann_json::nlohmann_json)

rdmad_library(rdmad_gpu
  SOURCES gpu/gpu.cc gpu/pinned_mapping.cc gpu/snapshot_plan.cc gpu/table_writer.cc gpu/workspace.cc
  DEPS rdmad_kernels)
target_include_directories(rdmad_gpu SYSTEM PRIVATE "${XXHASH_INCLUDE_DIR}")
if(RDMAD_HAS_CUDA)
  rdmad_kernel_image(kernel_image gpu/kernel.cu kRdmadKernelImage)
  target_sources(rdmad_gpu PRIVATE
    gpu/cuda_context.cc gpu/cuda_driver.cc gpu/cuda_library.cc gpu/cuda_memory.cc "${kernel_image}")
  target_include_directories(rdmad_gpu SYSTEM PRIVATE "${RDMAD_CUDA_INCLUDE_DIR}")
else()
  target_sources(rdmad_gpu PRIVATE gpu/no_cuda.cc)
endif()
