include(${PROJECT_SOURCE_DIR}/cmake/PythonPackage.cmake)

set(HEMIBIT_CUTLASS_DIR "" CACHE PATH "CUTLASS's include folder; by default that of the nvidia-cutlass package")
if(NOT HEMIBIT_CUTLASS_DIR)
  hemibit_find_python_package(cutlass_library cutlass_package)
  set(HEMIBIT_CUTLASS_DIR ${cutlass_package}/source/include)
endif()

math(EXPR cuda_version "1000 * ${CUDAToolkit_VERSION_MAJOR} + 10 * ${CUDAToolkit_VERSION_MINOR}")
target_compile_definitions(hemibit PRIVATE HEMIBIT_CUDA_VERSION=${cuda_version})
file(GLOB host_sources CONFIGURE_DEPENDS src/*/cuda/*.cpp src/gemm/sm*/*.cpp)
target_sources(hemibit PRIVATE ${host_sources})
target_link_libraries(hemibit PRIVATE CUDA::cudart_static)

function(hemibit_add_kernels name architectures)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  target_link_libraries(${name} PRIVATE hemibit_options)
  target_compile_options(${name} PRIVATE --expt-relaxed-constexpr -Xfatbin=-compress-all)
  target_sources(hemibit PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

# Machine code for Ampere, Ada and Hopper, and PTX for the cards after them.
file(GLOB portable_sources CONFIGURE_DEPENDS src/*/cuda/*.cu src/gemm/sm80/*.cu)
hemibit_add_kernels(hemibit_portable "80;89-real;90-real" ${portable_sources})

# One translation unit of tuned kernels; the remaining arguments define its operand types.
function(hemibit_add_hopper_kernels name source)
  hemibit_add_kernels(${name} 90a-real ${source})
  target_include_directories(${name} SYSTEM PRIVATE ${HEMIBIT_CUTLASS_DIR})
  target_compile_definitions(${name} PRIVATE ${ARGN} HEMIBIT_RACECHECK=$<BOOL:${HEMIBIT_RACECHECK}>)
  target_compile_options(${name} PRIVATE -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
  if(HEMIBIT_STRICT)
    set_property(TARGET ${name} PROPERTY CUDA_COMPILER_LAUNCHER
                 sh ${PROJECT_SOURCE_DIR}/scripts/check_ptxas.sh ${CMAKE_CUDA_COMPILER_LAUNCHER})
  endif()
endfunction()

# Weight-only kernels for each entry of kTunedFormats and each dtype.
set(formats_header ${PROJECT_SOURCE_DIR}/src/formats/tiles.hpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${formats_header})
file(STRINGS ${formats_header} formats REGEX "> kTunedFormats")
string(REGEX MATCHALL "[0-9], [0-9]" formats "${formats}")
foreach(format IN LISTS formats)
  string(SUBSTRING "${format}" 0 1 ebits)
  string(SUBSTRING "${format}" 3 1 mbits)
  foreach(type Float16 BFloat16)
    hemibit_add_hopper_kernels(hemibit_sm90_e${ebits}m${mbits}_${type} src/gemm/sm90/weight_only.cu
      HEMIBIT_DECODER_EBITS=${ebits} HEMIBIT_DECODER_MBITS=${mbits} HEMIBIT_DECODER_TYPE=${type})
  endforeach()
endforeach()

function(hemibit_add_fp8_kernels weight token output)
  hemibit_add_hopper_kernels(hemibit_sm90_${weight}_${token}_${output} src/gemm/sm90/fp8.cu
    HEMIBIT_WEIGHT_CODE=${weight} HEMIBIT_TOKEN_CODE=${token} HEMIBIT_OUTPUT=k${output})
endfunction()

hemibit_add_fp8_kernels(E4M3 E4M3 Plain)
hemibit_add_fp8_kernels(SparseE4M3 E4M3 Plain)
hemibit_add_fp8_kernels(SparseE4M3 E5M2 Plain)
hemibit_add_fp8_kernels(SparseE4M3 E4M3 Swapped)
hemibit_add_fp8_kernels(TiledE3M2 E4M3 Plain)
hemibit_add_fp8_kernels(E4M3 E4M3 Hidden)
hemibit_add_fp8_kernels(SparseE4M3 E4M3 Hidden)

if(HEMIBIT_TESTS)
  add_executable(tile_sweep ${PROJECT_SOURCE_DIR}/tools/tile_sweep.cpp)
  set_target_properties(tile_sweep PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  target_link_libraries(tile_sweep PRIVATE hemibit hemibit_options CUDA::cudart_static)
endif()
