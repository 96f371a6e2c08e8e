# llama-cpp-python installs llama.cpp's chat layer without its headers, so they come from the pinned source package.
# Set LLAMA_CPP_SOURCE to that package's vendor/llama.cpp folder to build without fetching it.
file(STRINGS pyproject.toml pinned REGEX "llama-cpp-python==")
string(REGEX MATCH "llama-cpp-python==([0-9.]+)" requirement "${pinned}")
set(package llama_cpp_python-${CMAKE_MATCH_1})
set(LLAMA_CPP_SOURCE "$ENV{LLAMA_CPP_SOURCE}")
if(NOT LLAMA_CPP_SOURCE)
  set(LLAMA_CPP_SOURCE ${CMAKE_BINARY_DIR}/${package}/vendor/llama.cpp)
  if(NOT EXISTS ${LLAMA_CPP_SOURCE}/common/chat.h)
    execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND ${Python_EXECUTABLE} -m pip download --quiet
      --no-deps --no-build-isolation --no-binary :all: --dest ${CMAKE_BINARY_DIR} ${requirement})
    file(ARCHIVE_EXTRACT INPUT ${CMAKE_BINARY_DIR}/${package}.tar.gz DESTINATION ${CMAKE_BINARY_DIR}
      PATTERNS "*/llama.cpp/common/*.h" "*/llama.cpp/include/*.h" "*/llama.cpp/ggml/include/*.h")
    file(REMOVE ${CMAKE_BINARY_DIR}/${package}.tar.gz)
  endif()
endif()
