cmake_minimum_required(VERSION 3.16)
project(outside C)
find_package(megaaot ${WANTED} REQUIRED)

foreach(library megaaot static aot)
  add_executable(with_${library} main.c)
  target_link_libraries(with_${library} megaaot::${library})
endforeach()

add_custom_target(bundles ALL megaaot::command build "${CMAKE_SOURCE_DIR}/regression/regression.yaml" VERBATIM)
