# The driver is loaded at run time, so all that is needed here is nvcc and its headers.
set(RDMAD_CUDA AUTO CACHE STRING "Support CUDA GPUs: ON, OFF, or AUTO to do so if there is an nvcc")
set(RDMAD_CUDA_ARCHITECTURES 80 90 100 120)

if(RDMAD_CUDA)
  # ./dev puts CUDA 12.8 in .cache/, since a driver loads no kernel of a later major release.
  find_program(RDMAD_NVCC nvcc HINTS "${PROJECT_SOURCE_DIR}/.cache/cuda-12" ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
endif()
set(RDMAD_HAS_CUDA OFF)
if(RDMAD_CUDA AND RDMAD_NVCC)
  file(REAL_PATH "${RDMAD_NVCC}" nvcc_path)
  cmake_path(GET nvcc_path PARENT_PATH nvcc_folder)
  find_path(RDMAD_CUDA_INCLUDE_DIR cuda.h NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH HINTS "${nvcc_folder}/.."
    PATH_SUFFIXES include targets/x86_64-linux/include targets/sbsa-linux/include)
  find_path(RDMAD_CUDA_INCLUDE_DIR cuda.h)
  find_program(RDMAD_BIN2C bin2c HINTS "${nvcc_folder}")
  execute_process(COMMAND "${RDMAD_NVCC}" --list-gpu-code OUTPUT_VARIABLE nvcc_targets)
  if(RDMAD_CUDA_INCLUDE_DIR AND RDMAD_BIN2C AND nvcc_targets MATCHES "sm_120")
    set(RDMAD_HAS_CUDA ON)
  endif()
  execute_process(COMMAND "${RDMAD_NVCC}" --version OUTPUT_VARIABLE nvcc_version)
  if(RDMAD_HAS_CUDA AND NOT nvcc_version MATCHES "release 12")
    message(WARNING "${RDMAD_NVCC} is not of CUDA 12, so this build will refuse GPUs on drivers "
                    "before 580. Set RDMAD_NVCC to that of CUDA 12.8, which 535 can load.")
  endif()
endif()
if(RDMAD_CUDA AND NOT RDMAD_HAS_CUDA)
  if(NOT RDMAD_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "RDMAD_CUDA needs the CUDA Toolkit, 12.8 or later; put its nvcc on PATH")
  endif()
  message(STATUS "No CUDA Toolkit of 12.8 or later was found, so this build cannot use GPUs")
endif()

# rdmad_kernel_image(OUTPUT_VARIABLE SOURCE SYMBOL)
#
# Compiles SOURCE for each architecture, and to PTX for later ones. Gives a C file that defines the
# result as SYMBOL.
function(rdmad_kernel_image output source symbol)
  set(image "${CMAKE_CURRENT_BINARY_DIR}/${symbol}.fatbin")
  list(GET RDMAD_CUDA_ARCHITECTURES 0 oldest)
  set(flags -gencode "arch=compute_${oldest},code=compute_${oldest}")
  foreach(architecture IN LISTS RDMAD_CUDA_ARCHITECTURES)
    list(APPEND flags -gencode "arch=compute_${architecture},code=sm_${architecture}")
  endforeach()
  if(RDMAD_WERROR)
    list(APPEND flags -Werror all-warnings)
  endif()
  add_custom_command(
    OUTPUT "${image}.c" BYPRODUCTS "${image}"
    COMMAND "${RDMAD_NVCC}" --fatbin -std=c++20 --expt-relaxed-constexpr ${flags}
            -I "${PROJECT_SOURCE_DIR}" -MD -MT "${image}.c" -MF "${image}.d" -o "${image}"
            "${CMAKE_CURRENT_SOURCE_DIR}/${source}"
    COMMAND "${RDMAD_BIN2C}" --const --type longlong --name ${symbol} "${image}" > "${image}.c"
    DEPENDS "${source}" DEPFILE "${image}.d"
    VERBATIM)
  set(${output} "${image}.c" PARENT_SCOPE)
endfunction()
