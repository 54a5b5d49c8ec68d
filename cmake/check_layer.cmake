# A script, run in the project's root: fails if a file in FOLDER reaches a folder beside it that is
# not in USES, by including from it or by declaring a name in its namespace.
cmake_minimum_required(VERSION 3.25)
cmake_path(GET FOLDER PARENT_PATH parent)
cmake_path(GET FOLDER FILENAME own)
set(reference "^(#include \"${parent}/|namespace rdmad::)([a-z0-9_]+)(/| {|\\.h)")

file(GLOB files RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" "${FOLDER}/*.cc" "${FOLDER}/*.h")
foreach(file IN LISTS files)
  file(STRINGS "${file}" lines REGEX "${reference}")
  foreach(line IN LISTS lines)
    string(REGEX MATCH "${reference}" matched "${line}")
    set(used "${CMAKE_MATCH_2}")
    if(CMAKE_MATCH_3 STREQUAL " {" AND NOT IS_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/${parent}/${used}")
      continue()
    endif()
    if(NOT used STREQUAL own AND NOT used IN_LIST USES)
      message(SEND_ERROR "${file}: error: ${used} is not among the USES of ${FOLDER}/CMakeLists.txt. "
                         "Add it there if it is on a lower row.")
    endif()
  endforeach()
endforeach()
