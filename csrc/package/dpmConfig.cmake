# Gives the targets dpm::dpm, which is the shared library, and dpm::static. In a project that has
# Fortran, dpm::fortran builds the module and links to the shared library.
include(CMakeFindDependencyMacro)
get_property(_dpm_languages GLOBAL PROPERTY ENABLED_LANGUAGES)
list(FILTER _dpm_languages INCLUDE REGEX "^(C|CXX|Fortran)$")
find_dependency(MPI COMPONENTS ${_dpm_languages})
list(GET _dpm_languages 0 _dpm_language)

if(NOT TARGET dpm::dpm)
  get_filename_component(_dpm_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(dpm::dpm SHARED IMPORTED)
  add_library(dpm::static STATIC IMPORTED)
  set_target_properties(dpm::dpm dpm::static PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${_dpm_prefix}/include")
  set_target_properties(dpm::dpm PROPERTIES
    IMPORTED_LOCATION "${_dpm_prefix}/lib/libdpm.so.0"
    INTERFACE_LINK_LIBRARIES MPI::MPI_${_dpm_language})
  set_target_properties(dpm::static PROPERTIES
    IMPORTED_LOCATION "${_dpm_prefix}/lib/libdpm.a"
    INTERFACE_LINK_LIBRARIES "MPI::MPI_${_dpm_language};-pthread;m;-l:libz.so.1;${CMAKE_DL_LIBS}")

  if("Fortran" IN_LIST _dpm_languages)
    add_library(dpm_fortran STATIC EXCLUDE_FROM_ALL "${_dpm_prefix}/include/dpm.f90")
    set_target_properties(dpm_fortran PROPERTIES
      Fortran_MODULE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/dpm_modules"
      POSITION_INDEPENDENT_CODE ON)
    target_include_directories(dpm_fortran INTERFACE "${CMAKE_CURRENT_BINARY_DIR}/dpm_modules")
    target_link_libraries(dpm_fortran PUBLIC dpm::dpm MPI::MPI_Fortran)
    add_library(dpm::fortran ALIAS dpm_fortran)
  endif()
endif()
