# Gives the targets dpm::dpm, which is the shared library, and dpm::static.
include(CMakeFindDependencyMacro)
find_dependency(MPI COMPONENTS C)
find_dependency(Threads)

if(NOT TARGET dpm::dpm)
  get_filename_component(_dpm_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(dpm::dpm SHARED IMPORTED)
  add_library(dpm::static STATIC IMPORTED)
  set_target_properties(dpm::dpm dpm::static PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${_dpm_prefix}/include")
  set_target_properties(dpm::dpm PROPERTIES
    IMPORTED_LOCATION "${_dpm_prefix}/lib/libdpm.so.0"
    INTERFACE_LINK_LIBRARIES MPI::MPI_C)
  set_target_properties(dpm::static PROPERTIES
    IMPORTED_LOCATION "${_dpm_prefix}/lib/libdpm.a"
    INTERFACE_LINK_LIBRARIES "MPI::MPI_C;Threads::Threads;m;-l:libz.so.1;${CMAKE_DL_LIBS}")
endif()
