cmake_minimum_required(VERSION 3.25)
project(rdmad VERSION 0.1.0 LANGUAGES C CXX)

if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  set(tests_by_default ON)
endif()
option(RDMAD_BUILD_TESTS "Build the tests and benchmarks" ${tests_by_default})
option(RDMAD_BUILD_PYTHON "Build the extension of the Python package" OFF)
option(RDMAD_WERROR "Treat compiler warnings as errors" OFF)
set(RDMAD_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined")

include(cmake/settings.cmake)
include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)
include(cmake/targets.cmake)
include(cmake/layers.cmake)

# Each folder links only to those above it; the client never links transports or daemon.
add_subdirectory(common)
add_subdirectory(kernels)
add_subdirectory(proto)
add_subdirectory(transports)
add_subdirectory(daemon)
add_subdirectory(client)

if(RDMAD_BUILD_PYTHON)
  add_subdirectory(client/python)
endif()

if(PROJECT_IS_TOP_LEVEL)
  include(cmake/install.cmake)
endif()

if(RDMAD_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
