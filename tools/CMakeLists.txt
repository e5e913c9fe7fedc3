set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

add_executable(fit_tile_costs fit_tile_costs.cpp)
target_link_libraries(fit_tile_costs PRIVATE hemibit hemibit_options)

if(HEMIBIT_HAS_CUDA)
  add_executable(tile_sweep tile_sweep.cpp)
  target_link_libraries(tile_sweep PRIVATE hemibit hemibit_options CUDA::cudart_static)
endif()
