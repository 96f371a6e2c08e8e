cmake_minimum_required(VERSION 3.21)
project(ggsteer LANGUAGES CXX)

option(GGSTEER_CORE_TESTS "Build the core's tests under AddressSanitizer and UBSan, without Python" OFF)
option(GGSTEER_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

add_library(core STATIC cpp/core/ggml.cpp cpp/core/inspection.cpp cpp/core/log.cpp cpp/core/operand.cpp
  cpp/core/sample.cpp cpp/core/tap.cpp cpp/core/term.cpp)
target_include_directories(core PUBLIC cpp)
if(NOT MSVC)
  target_compile_options(core PUBLIC -Wall -Wextra -Wpedantic -Wshadow $<$<BOOL:${GGSTEER_WERROR}>:-Werror>)
endif()

if(GGSTEER_CORE_TESTS)
  target_compile_options(core PUBLIC -g -O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(core PUBLIC -fsanitize=address,undefined)
  add_executable(core_tests cpp/tests/tap_test.cpp)
  target_link_libraries(core_tests PRIVATE core ${CMAKE_DL_LIBS})
else()
  find_package(Python 3.15 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_tap NB_SUPPRESS_WARNINGS cpp/bindings.cpp)
  target_link_libraries(_tap PRIVATE core)

  # Its llama.cpp symbols stay open until Python has loaded llama-cpp-python's own libraries.
  include(cmake/llama_headers.cmake)
  nanobind_add_module(_bridge NB_SUPPRESS_WARNINGS cpp/bridge_bindings.cpp)
  target_include_directories(_bridge PRIVATE cpp)
  target_include_directories(_bridge SYSTEM PRIVATE
    ${LLAMA_CPP_SOURCE}/common ${LLAMA_CPP_SOURCE}/include ${LLAMA_CPP_SOURCE}/ggml/include)
  target_compile_options(_bridge PRIVATE $<TARGET_PROPERTY:core,INTERFACE_COMPILE_OPTIONS>)
  target_link_options(_bridge PRIVATE $<$<PLATFORM_ID:Darwin>:LINKER:-undefined,dynamic_lookup>)

  install(DIRECTORY vectors/ DESTINATION ggsteer_vectors FILES_MATCHING PATTERN "*.toml" PATTERN "*.tsv" PATTERN "*.gguf")
  install(TARGETS _tap _bridge LIBRARY DESTINATION ggsteer/backends/llama)
endif()
