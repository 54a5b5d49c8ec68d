# rdmad_library(NAME SOURCES ... DEPS ...)
function(rdmad_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  add_library(${name} STATIC ${ARG_SOURCES})
  target_link_libraries(${name} PUBLIC ${ARG_DEPS} PRIVATE rdmad_settings)
endfunction()

# rdmad_program(NAME SOURCES ... DEPS ...)
function(rdmad_program name)
  cmake_parse_arguments(ARG "" "" "SOURCES;DEPS" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PRIVATE ${ARG_DEPS} rdmad_settings)
endfunction()

# All generated sources, for tools that parse the code without building it.
add_custom_target(rdmad_generated)

# rdmad_proto(NAME ROOT dir FILE path/under/root.proto [DEPS ...])
#
# Makes NAME, with the messages, and NAME_grpc, with the service. They are apart so that code
# which only handles messages does not pay for gRPC's headers.
function(rdmad_proto name)
  cmake_parse_arguments(ARG "" "ROOT;FILE" "DEPS" ${ARGN})
  set(out "${PROJECT_BINARY_DIR}/generated")
  string(REGEX REPLACE "\\.proto$" "" stem "${out}/${ARG_FILE}")
  file(MAKE_DIRECTORY "${out}")
  add_custom_command(
    OUTPUT "${stem}.pb.cc" "${stem}.pb.h" "${stem}.grpc.pb.cc" "${stem}.grpc.pb.h"
    COMMAND "${PROTOC}" -I "${ARG_ROOT}" --cpp_out "${out}" --grpc_out "${out}"
            "--plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN}" "${ARG_ROOT}/${ARG_FILE}"
    DEPENDS "${ARG_ROOT}/${ARG_FILE}"
    VERBATIM)
  add_custom_target(${name}_sources DEPENDS "${stem}.pb.h")
  add_dependencies(rdmad_generated ${name}_sources)
  add_library(${name} STATIC "${stem}.pb.cc")
  add_dependencies(${name} ${name}_sources)
  target_include_directories(${name} SYSTEM PUBLIC "${out}")
  target_link_libraries(${name} PUBLIC PkgConfig::protobuf ${ARG_DEPS})
  add_library(${name}_grpc STATIC "${stem}.grpc.pb.cc")
  target_link_libraries(${name}_grpc PUBLIC ${name} PkgConfig::grpc)
endfunction()
