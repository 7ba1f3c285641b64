# What `cmake --install` installs: the C++ API, for `find_package(narrowbit)`.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/narrowbit)

# Each library has a file of its own, so that a machine without CUDA can use the others.
foreach(part core cpu cuda)
  if(TARGET narrowbit_${part})
    add_library(narrowbit::${part} ALIAS narrowbit_${part})
    set_target_properties(narrowbit_${part} PROPERTIES EXPORT_NAME ${part})
    install(TARGETS narrowbit_${part} EXPORT narrowbit-${part}
            INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
    install(EXPORT narrowbit-${part} NAMESPACE narrowbit:: DESTINATION ${package_directory})
  endif()
endforeach()
install(DIRECTORY include/narrowbit TYPE INCLUDE)

write_basic_package_version_file(narrowbit-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/narrowbit-config.cmake ${PROJECT_BINARY_DIR}/narrowbit-config-version.cmake
        DESTINATION ${package_directory})
