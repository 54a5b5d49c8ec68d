# `cmake --install`, and the .deb that `cpack` makes of the same files.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# A wheel gets these too. Its build folder may be the one that the .deb is made from.
function(rdmad_share file folder name)
  install(FILES "${file}" DESTINATION "${CMAKE_INSTALL_DATAROOTDIR}/${folder}" RENAME ${name} COMPONENT system)
  if(SKBUILD)
    install(FILES "${file}" DESTINATION "${SKBUILD_DATA_DIR}/share/${folder}" RENAME ${name}
      COMPONENT python EXCLUDE_FROM_ALL)
  endif()
endfunction()

# The manual pages are the docs' own, so they cannot fall behind.
find_program(RDMAD_LOWDOWN lowdown)
add_custom_target(manual ALL)
function(rdmad_manual name section page summary)
  set(output "${PROJECT_BINARY_DIR}/manual/${name}.${section}")
  set(source "${PROJECT_SOURCE_DIR}/docs/${page}")
  set(script "${PROJECT_SOURCE_DIR}/cmake/manual.cmake")
  add_custom_command(
    OUTPUT "${output}"
    COMMAND "${CMAKE_COMMAND}" "-DLOWDOWN=${RDMAD_LOWDOWN}" "-DNAME=${name}" "-DSECTION=${section}"
            "-DSUMMARY=${summary}" "-DVERSION=${PROJECT_VERSION}" "-DSOURCE=${source}"
            "-DOUTPUT=${output}" -P "${script}"
    DEPENDS "${source}" "${script}"
    VERBATIM)
  target_sources(manual PRIVATE "${output}")
  rdmad_share("${output}" man/man${section} ${name}.${section})
endfunction()

if(RDMAD_LOWDOWN)
  rdmad_manual(rdmactl 1 cli.md "move and inspect model weights through this node's rdmad")
  rdmad_manual(rdmad 8 configuration.md "the daemon that moves model weights between nodes")
else()
  message(WARNING "There will be no manual pages. For those, install lowdown.")
endif()
foreach(program IN ITEMS rdmad rdmactl)
  rdmad_share(deploy/completion.bash bash-completion/completions ${program})
endforeach()

set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME system)
install(TARGETS rdmad rdmactl)
install(TARGETS rdmad_shared EXPORT rdmad INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY client/include/ kernels/include/ TYPE INCLUDE)
install(DIRECTORY proto/rdmad TYPE INCLUDE)
install(FILES README.md TYPE DOC)
install(DIRECTORY docs deploy TYPE DOC PATTERN debian EXCLUDE)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/rdmad")
install(EXPORT rdmad NAMESPACE rdmad:: FILE rdmad-targets.cmake DESTINATION "${package_folder}")
write_basic_package_version_file(rdmad-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/rdmad-config.cmake "${PROJECT_BINARY_DIR}/rdmad-config-version.cmake"
  DESTINATION "${package_folder}")

# These name /usr and /etc, so only the .deb has them.
set(only_in_deb COMPONENT service EXCLUDE_FROM_ALL)
install(FILES deploy/systemd/rdmad.service DESTINATION lib/systemd/system ${only_in_deb})
install(FILES deploy/systemd/rdmad.sysusers DESTINATION lib/sysusers.d RENAME rdmad.conf ${only_in_deb})
install(FILES deploy/systemd/rdmad.toml DESTINATION /etc/rdmad ${only_in_deb})

set(CPACK_GENERATOR DEB)
set(CPACK_COMPONENTS_ALL system service)
set(CPACK_COMPONENTS_GROUPING ALL_COMPONENTS_IN_ONE)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The rdmad project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Weight sync from trainers to inference servers")
set(CPACK_PACKAGE_DESCRIPTION "The daemon, rdmactl, and the C++ client with its headers.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "systemd | systemd-standalone-sysusers")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "ibverbs-providers, libfabric1, libibverbs1, librdmacm1")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS libabsl-dev)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
foreach(file IN ITEMS conffiles postinst postrm prerm triggers)
  list(APPEND CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA "${PROJECT_SOURCE_DIR}/deploy/debian/${file}")
endforeach()
include(CPack)
