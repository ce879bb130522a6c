# What `cmake --install` and a wheel hold.
include(CMakePackageConfigHelpers)

set(manuals ${PROJECT_BINARY_DIR}/manuals)
if(NOT CMAKE_CROSSCOMPILING)
  add_custom_command(TARGET shardcheck POST_BUILD VERBATIM
    COMMAND ${CMAKE_COMMAND} -E make_directory ${manuals}
    COMMAND shardcheck man > ${manuals}/shardcheck.1
    COMMAND shardcheck completion bash > ${manuals}/shardcheck
    COMMAND shardcheck completion zsh > ${manuals}/_shardcheck
    COMMAND shardcheck completion fish > ${manuals}/shardcheck.fish)
endif()

if(SKBUILD)
  # The command is the executable itself, which finds the library in ../lib. The Python API has its own copy.
  set(share ${SKBUILD_DATA_DIR}/share)
  install(TARGETS shardcheck DESTINATION ${SKBUILD_SCRIPTS_DIR})
  foreach(folder ${SKBUILD_DATA_DIR}/lib shardcheck)
    install(TARGETS shardcheck_shared DESTINATION ${folder})
  endforeach()
else()
  set(share ${CMAKE_INSTALL_DATADIR})
  set(package ${CMAKE_INSTALL_LIBDIR}/cmake/shardcheck)
  set_target_properties(shardcheck_shared PROPERTIES EXPORT_NAME shardcheck SOVERSION ${PROJECT_VERSION_MAJOR})
  set_target_properties(shardcheck_static PROPERTIES EXPORT_NAME static)
  install(TARGETS shardcheck)
  install(TARGETS shardcheck_shared shardcheck_static EXPORT shardcheck-targets
    INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(FILES include/shardcheck.h TYPE INCLUDE)
  install(EXPORT shardcheck-targets NAMESPACE shardcheck:: DESTINATION ${package})
  write_basic_package_version_file(shardcheck-config-version.cmake COMPATIBILITY SameMinorVersion)
  install(FILES cmake/shardcheck-config.cmake ${PROJECT_BINARY_DIR}/shardcheck-config-version.cmake DESTINATION ${package})
  file(RELATIVE_PATH pkgconfig_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
  configure_file(cmake/shardcheck.pc.in shardcheck.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/shardcheck.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endif()

install(FILES ${manuals}/shardcheck.1 DESTINATION ${share}/man/man1 OPTIONAL)
install(FILES ${manuals}/shardcheck DESTINATION ${share}/bash-completion/completions OPTIONAL)
install(FILES ${manuals}/_shardcheck DESTINATION ${share}/zsh/site-functions OPTIONAL)
install(FILES ${manuals}/shardcheck.fish DESTINATION ${share}/fish/vendor_completions.d OPTIONAL)
