# rdmad_layers(ROW...)
#
# Adds the subfolders of the current folder. Each ROW names some, and the lowest row comes first.
function(rdmad_layers)
  set(RDMAD_LOWER_LAYERS "")
  foreach(row IN LISTS ARGN)
    separate_arguments(row)
    foreach(layer IN LISTS row)
      add_subdirectory(${layer})
    endforeach()
    list(APPEND RDMAD_LOWER_LAYERS ${row})
  endforeach()
endfunction()

# rdmad_layer([SOURCES ...] [USES layer...] [DEPS target...])
#
# Makes the library of a folder that rdmad_layers adds: for daemon/pull, rdmad_daemon_pull. USES
# names the folders beside it that it may include. Configuring fails if one of those is not on a
# lower row, and building fails if a file includes any other.
function(rdmad_layer)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES;DEPS" ${ARGN})
  file(RELATIVE_PATH folder "${PROJECT_SOURCE_DIR}" "${CMAKE_CURRENT_SOURCE_DIR}")
  cmake_path(GET folder PARENT_PATH parent)
  string(REPLACE "/" "_" name "rdmad_${folder}")
  foreach(used IN LISTS ARG_USES)
    if(NOT used IN_LIST RDMAD_LOWER_LAYERS)
      message(FATAL_ERROR "${folder} may not use ${parent}/${used}, which is not on a lower row")
    endif()
    list(APPEND ARG_DEPS rdmad_${parent}_${used})
  endforeach()
  if(NOT ARG_SOURCES)
    add_library(${name} INTERFACE)
    target_link_libraries(${name} INTERFACE ${ARG_DEPS})
    return()
  endif()

  set(script "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/check_layer.cmake")
  set(stamp "${CMAKE_CURRENT_BINARY_DIR}/includes.checked")
  file(GLOB files CONFIGURE_DEPENDS *.cc *.h)
  add_custom_command(
    OUTPUT "${stamp}"
    COMMAND "${CMAKE_COMMAND}" "-DFOLDER=${folder}" "-DUSES=${ARG_USES}" -P "${script}"
    COMMAND "${CMAKE_COMMAND}" -E touch "${stamp}"
    DEPENDS ${files} "${script}"
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
    COMMENT "Checking what ${folder} includes"
    VERBATIM)
  rdmad_library(${name} SOURCES ${ARG_SOURCES} "${stamp}" DEPS ${ARG_DEPS})
  # A layer is often just over one batch, and each batch pays for the same headers.
  math(EXPR batch_size "${CMAKE_UNITY_BUILD_BATCH_SIZE} * 3 / 2")
  set_target_properties(${name} PROPERTIES UNITY_BUILD_BATCH_SIZE ${batch_size})
endfunction()
