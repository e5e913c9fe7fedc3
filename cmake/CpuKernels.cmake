# Builds kernel sources for one instruction set, in the namespace hemibit::cpu::<name>. They are optimized in
# every configuration, because they count on inlining, unrolling and vectorizing.
function(hemibit_add_cpu_target name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;FLAGS")
  set(objects hemibit_cpu_${name})
  add_library(${objects} OBJECT ${arg_SOURCES})
  target_link_libraries(${objects} PRIVATE hemibit_options)
  target_compile_features(${objects} PRIVATE cxx_std_20)
  target_compile_definitions(${objects} PRIVATE HEMIBIT_CPU_TARGET=${name} HEMIBIT_CPU_TARGET_NAME="${name}")
  # Without -fno-trapping-math, GCC will not vectorize the codec's selects. It changes no result.
  target_compile_options(${objects} PRIVATE -O3 -fno-trapping-math ${arg_FLAGS})
  set_target_properties(${objects} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_sources(hemibit PRIVATE $<TARGET_OBJECTS:${objects}>)
endfunction()

file(GLOB kernels CONFIGURE_DEPENDS src/*/cpu/simd/*.cpp)
hemibit_add_cpu_target(portable SOURCES ${kernels})

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  # targets.cpp tests the processor for exactly these features.
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  hemibit_add_cpu_target(avx2 SOURCES ${kernels} FLAGS ${avx2})
  hemibit_add_cpu_target(avx512 SOURCES ${kernels} FLAGS ${avx512})
  hemibit_add_cpu_target(avx512bf16 SOURCES src/gemm/cpu/simd/linear.cpp FLAGS ${avx512} -mavx512bf16)
  target_compile_definitions(hemibit PRIVATE HEMIBIT_CPU_X86)
endif()
