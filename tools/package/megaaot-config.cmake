# find_package(megaaot) gives these targets. Link one of the libraries.
#
#   megaaot::megaaot   the loader, shared
#   megaaot::static    the loader, static
#   megaaot::aot       the loader and the recorder, shared
#   megaaot::command   the command, for add_custom_command
if(TARGET megaaot::megaaot)
  return()
endif()
get_filename_component(_megaaot_prefix "${CMAKE_CURRENT_LIST_DIR}" REALPATH)
get_filename_component(_megaaot_prefix "${_megaaot_prefix}/../../.." ABSOLUTE)

add_library(megaaot::megaaot SHARED IMPORTED)
set_target_properties(megaaot::megaaot PROPERTIES
  IMPORTED_LOCATION "${_megaaot_prefix}/lib/libmegaaot.so.1"
  IMPORTED_SONAME libmegaaot.so.1)

add_library(megaaot::aot SHARED IMPORTED)
set_target_properties(megaaot::aot PROPERTIES
  IMPORTED_LOCATION "${_megaaot_prefix}/lib/libmegaaot_aot.so.1"
  IMPORTED_SONAME libmegaaot_aot.so.1)

add_library(megaaot::static STATIC IMPORTED)
set_target_properties(megaaot::static PROPERTIES
  IMPORTED_LOCATION "${_megaaot_prefix}/lib/libmegaaot.a"
  INTERFACE_LINK_LIBRARIES "dl;m;pthread")

set_target_properties(megaaot::megaaot megaaot::aot megaaot::static PROPERTIES
  INTERFACE_INCLUDE_DIRECTORIES "${_megaaot_prefix}/include")

add_executable(megaaot::command IMPORTED)
set_target_properties(megaaot::command PROPERTIES
  IMPORTED_LOCATION "${_megaaot_prefix}/bin/megaaot")

unset(_megaaot_prefix)
