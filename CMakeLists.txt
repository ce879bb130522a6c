cmake_minimum_required(VERSION 3.16)
project(shardcheck VERSION 0.2.0 LANGUAGES C)

option(SHARDCHECK_TESTS "Build the C tests and the benchmarks" ON)
option(SHARDCHECK_LAB "Build the `train` and `experiments` commands" ON)
option(SHARDCHECK_WERROR "Treat warnings as errors" OFF)
set(SHARDCHECK_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_FLAGS_RELEASE "-O2")
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
find_package(Threads REQUIRED)
include(GNUInstallDirs)

# No contraction: a result must not depend on where the compiler chose to fuse a multiply and an add.
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffp-contract=off -fno-math-errno)
add_compile_definitions(_GNU_SOURCE _DARWIN_C_SOURCE _FILE_OFFSET_BITS=64 SC_VERSION="${PROJECT_VERSION}")
if(SHARDCHECK_WERROR)
  add_compile_options(-Werror)
endif()
include_directories(include src)

# These are loaded into the user's programs, so they link almost nothing, and no sanitizer.
set(preloads "")
if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  set(preloads python_path writes)
  add_library(python_path MODULE src/launch/preload/python_path.c)
  add_library(writes MODULE src/launch/preload/writes.c src/launch/preload/calls.c src/launch/preload/children.c
    src/launch/preload/listings.c src/launch/guard/landlock.c)
  target_link_libraries(writes ${CMAKE_DL_LIBS})
  set_target_properties(${preloads} PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY preload LINK_OPTIONS -s)
endif()

if(SHARDCHECK_SANITIZE)
  add_compile_options(-g -fsanitize=${SHARDCHECK_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${SHARDCHECK_SANITIZE})
endif()
link_libraries(Threads::Threads m ${CMAKE_DL_LIBS})

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.c)
list(FILTER library_sources EXCLUDE REGEX "/src/(cli|launch/preload)/[^/]*$")
if(NOT SHARDCHECK_LAB)
  file(GLOB_RECURSE lab_sources src/lab/*.c src/cli/train.c src/cli/experiments.c)
  list(REMOVE_ITEM library_sources ${lab_sources})
  list(REMOVE_ITEM cli_sources ${lab_sources})
  set_source_files_properties(src/cli/main.c PROPERTIES COMPILE_DEFINITIONS SC_WITHOUT_LAB)
endif()

# The library carries the Python code, so that a recorded program's environment needs nothing installed.
file(GLOB_RECURSE python_sources CONFIGURE_DEPENDS python/shardcheck/*.py)
add_custom_command(OUTPUT python_files.c
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/python -DPRELOADS=${PROJECT_BINARY_DIR}/preload
    -DOUTPUT=python_files.c -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${python_sources} ${preloads} cmake/embed.cmake)
add_custom_command(OUTPUT cuda_source.c
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/src/tensor -DOUTPUT=cuda_source.c -P ${PROJECT_SOURCE_DIR}/cmake/embed_cuda.cmake
  DEPENDS src/tensor/keys.h src/tensor/sketch.cu cmake/embed_cuda.cmake)
set_source_files_properties(src/launch/runtime.c PROPERTIES COMPILE_DEFINITIONS
  "SC_PREFIX=\"${CMAKE_INSTALL_PREFIX}\";SC_LIBRARY_FOLDER=\"${CMAKE_INSTALL_LIBDIR}\"")

# The engine's kernels are plain loops that the compiler must vectorise. Neither option changes a result.
file(GLOB engine_kernels src/lab/engine/kernels/*.c)
set_source_files_properties(${engine_kernels} PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")

add_library(objects OBJECT ${library_sources} python_files.c cuda_source.c)
add_library(shardcheck_static STATIC $<TARGET_OBJECTS:objects>)
add_library(shardcheck_shared SHARED $<TARGET_OBJECTS:objects>)
set_target_properties(shardcheck_static shardcheck_shared PROPERTIES OUTPUT_NAME shardcheck)
add_executable(shardcheck ${cli_sources})
target_link_libraries(shardcheck shardcheck_static)
add_dependencies(shardcheck shardcheck_shared)

include(cmake/old_glibc.cmake)
include(cmake/install.cmake)

if(SHARDCHECK_TESTS AND SHARDCHECK_LAB) # the tests make their traces with the engine
  enable_testing()
  find_library(CMOCKA cmocka)
  find_path(CMOCKA_HEADERS cmocka.h)
  if(NOT CMOCKA OR NOT CMOCKA_HEADERS)
    message(STATUS "cmocka is not installed: the C tests use the stand-in in tests/unit/c/cross")
    set(CMOCKA "")
    set(CMOCKA_HEADERS tests/unit/c/cross)
  endif()
  add_custom_target(c_tests)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/unit/c/test_*.c)
  foreach(source ${test_sources})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${name} ${source})
    target_link_libraries(${name} shardcheck_static ${CMOCKA})
    target_include_directories(${name} PRIVATE ${CMOCKA_HEADERS})
    add_dependencies(c_tests ${name})
    add_test(NAME ${name} COMMAND ${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  endforeach()
  file(GLOB bench_sources CONFIGURE_DEPENDS bench/*.c)
  foreach(source ${bench_sources})
    get_filename_component(name ${source} NAME_WE)
    add_executable(bench_${name} ${source})
    target_link_libraries(bench_${name} shardcheck_static)
  endforeach()
  add_executable(check_pair examples/c/check_pair.c)
  target_link_libraries(check_pair shardcheck_shared)
  # A test builds this itself; clang-tidy needs to know its flags.
  add_library(writer OBJECT EXCLUDE_FROM_ALL tests/e2e/commands/programs/writer.c)
endif()
