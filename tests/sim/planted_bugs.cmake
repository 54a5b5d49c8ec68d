# The simulation must catch each of these bugs, and name the promise that it breaks. The changed
# copy of the file is linked ahead of the library that has the real one, which must be in no batch.
function(plant_bug name promise file right wrong)
  set(original "${PROJECT_SOURCE_DIR}/${file}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${original}")
  file(READ "${original}" source)
  string(REPLACE "${right}" "${wrong}" changed "${source}")
  if(changed STREQUAL source)
    message(FATAL_ERROR "${file} no longer has `${right}`; plant the bug ${name} another way")
  endif()
  set(copy "${CMAKE_CURRENT_BINARY_DIR}/planted/${name}.cc")
  file(WRITE "${copy}.new" "${changed}")
  file(COPY_FILE "${copy}.new" "${copy}" ONLY_IF_DIFFERENT)

  rdmad_program(storm_${name} SOURCES "${copy}" sim/storm_main.cc DEPS rdmad_storm)
  target_compile_options(storm_${name} PRIVATE -O0 -w)
  set_target_properties(storm_${name} PROPERTIES UNITY_BUILD OFF)
  add_test(NAME PlantedBug.${name} COMMAND storm_${name} 500)
  set_tests_properties(PlantedBug.${name} PROPERTIES PASS_REGULAR_EXPRESSION "broke ${promise}" TIMEOUT 900)
endfunction()

plant_bug(unchecked_piece CHECKED daemon/transfer/rail_round.cc "actual == expected" "true")
plant_bug(undrained_read PINNED daemon/transfer/fetch.cc "!staged->being_read" "true")
plant_bug(endless_patience ALONE daemon/relay/pace.cc "due_ = now + wait" "due_ = absl::InfiniteFuture()")
