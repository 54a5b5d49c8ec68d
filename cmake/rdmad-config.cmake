# find_package(rdmad) gives the target rdmad::client.
include(CMakeFindDependencyMacro)
find_dependency(absl)
include("${CMAKE_CURRENT_LIST_DIR}/rdmad-targets.cmake")
