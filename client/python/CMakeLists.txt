find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT nanobind_ROOT)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
find_package(nanobind 3 CONFIG REQUIRED)

# One binary serves Python 3.10 and later: the package nanobind-backend has what differs among them.
# Its name becomes a macro, in which clang-tidy would take a hyphen for a minus.
nanobind_add_module(_core BACKEND_MODULE nanobind_backend BACKEND_PYPI nanobind_backend
  NB_DOMAIN rdmad NB_SUPPRESS_WARNINGS NOMINSIZE
  native/bridge.cc native/geometry.cc native/links.cc native/module.cc native/results.cc
  native/shard_list.cc native/watch.cc)
target_link_libraries(_core PRIVATE rdmad_client rdmad_settings)
# Other extensions have their own Abseil and Protobuf, and must not bind to ours.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)

install(TARGETS _core LIBRARY DESTINATION rdmad COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS rdmad rdmactl RUNTIME DESTINATION rdmad/bin COMPONENT python EXCLUDE_FROM_ALL)
