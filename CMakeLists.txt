cmake_minimum_required(VERSION 3.25)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pyproject.toml)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version}")
project(hemibit VERSION ${version} LANGUAGES CXX)

set(HEMIBIT_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO to do so where nvcc is found")
set(HEMIBIT_CUDA_ARCHITECTURES all CACHE STRING "Compile for all supported GPUs, or native for those present")
option(HEMIBIT_TORCH "Build the PyTorch binding" OFF)
option(HEMIBIT_TESTS "Build the C++ tests" OFF)
option(HEMIBIT_SANITIZE "Build host code with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(HEMIBIT_RACECHECK "Build Hopper kernels whose barriers compute-sanitizer's racecheck can follow" OFF)
option(HEMIBIT_STRICT "Fail on warnings, register spills, serialized wgmma and a missing GoogleTest" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(HEMIBIT_CCACHE ccache)
if(HEMIBIT_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${HEMIBIT_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${HEMIBIT_CCACHE})
endif()

# pip hides CMake's output, so what the user must know is kept in a file too, which `make` shows.
file(WRITE ${PROJECT_BINARY_DIR}/notices.txt "")
function(hemibit_notice text)
  message(NOTICE "hemibit: ${text}")
  file(APPEND ${PROJECT_BINARY_DIR}/notices.txt "hemibit: ${text}\n")
endfunction()

include(cmake/Cuda.cmake)

# The codecs are defined operation by operation, so the compiler may not fuse a multiply with an add.
add_library(hemibit_options INTERFACE)
target_include_directories(hemibit_options INTERFACE include src)
target_compile_options(hemibit_options INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -ffp-contract=off $<$<BOOL:${HEMIBIT_STRICT}>:-Werror>>)
if(HEMIBIT_SANITIZE)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  # This -O1 overrides the kernels' -O3, at which one instrumented file takes minutes to compile.
  target_compile_options(hemibit_options INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1;-g1;-UNDEBUG;-D_GLIBCXX_ASSERTIONS>")
  target_link_options(hemibit_options INTERFACE ${sanitizers})
endif()

# The Hopper tile choice is plain C++, built everywhere so that it is tested everywhere.
file(GLOB sources CONFIGURE_DEPENDS src/*/*.cpp src/*/cpu/*.cpp src/gemm/sm90/tuning/*.cpp)
list(FILTER sources EXCLUDE REGEX "/src/torch/[^/]*$")
add_library(hemibit STATIC ${sources})
add_library(hemibit::hemibit ALIAS hemibit)
target_compile_features(hemibit PUBLIC cxx_std_20)
target_include_directories(hemibit PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(hemibit PRIVATE $<BUILD_INTERFACE:hemibit_options>)

include(cmake/CpuKernels.cmake)
# These run on either device, so nvcc compiles them if it is there.
file(GLOB general_sources CONFIGURE_DEPENDS src/*/*.cu)
if(HEMIBIT_HAS_CUDA)
  include(cmake/CudaKernels.cmake)
else()
  set_source_files_properties(${general_sources} PROPERTIES LANGUAGE CXX)
  target_sources(hemibit PRIVATE ${general_sources})
endif()
include(cmake/Install.cmake)
if(HEMIBIT_TORCH)
  set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME python)  # the only one that goes into a wheel
  add_subdirectory(src/torch)
endif()
if(HEMIBIT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tools)
endif()
