# Strict stand-ins for NVIDIA's driver and TensorRT, under the names of the real libraries. stand_in.h describes them.
find_package(Python3 REQUIRED COMPONENTS Interpreter)
set(CMAKE_CXX_VISIBILITY_PRESET default)
add_compile_options(-O0) # the kernels do the work
include_directories(${CMAKE_CURRENT_BINARY_DIR})
link_libraries(tensorrt_headers)

add_library(stand_in_driver SHARED driver.cpp)
set_target_properties(stand_in_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)

add_library(stand_in_kernels SHARED kernels.cpp)
target_link_libraries(stand_in_kernels PRIVATE stand_in_driver ${CMAKE_DL_LIBS})

add_custom_command(OUTPUT unused.h DEPENDS unused.py
  COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/unused.py ${TENSORRT_INCLUDE_DIR} unused.h
)
file(STRINGS ${TENSORRT_INCLUDE_DIR}/NvInferVersion.h major REGEX "define (TRT_MAJOR_[A-Z]+|NV_TENSORRT_MAJOR) +[0-9]+")
string(REGEX MATCH "[0-9]+" major "${major}")
add_library(stand_in_tensorrt SHARED graph.cpp plugin_layer.cpp tensorrt.cpp unused.h)
set_target_properties(stand_in_tensorrt PROPERTIES OUTPUT_NAME nvinfer SOVERSION ${major})
target_include_directories(stand_in_tensorrt SYSTEM PRIVATE ${ONNXRUNTIME_INCLUDE_DIR})
target_link_libraries(stand_in_tensorrt PRIVATE stand_in_driver ${ONNXRUNTIME_LIBRARY})

# pytest's own process loads it, and must gain no library named libcuda.so.1, which later tests would take for a driver.
add_library(one_plugin SHARED driver.cpp kernels.cpp one_plugin.cpp plugin_layer.cpp)
target_link_libraries(one_plugin PRIVATE ${CMAKE_DL_LIBS})

add_executable(twice twice.cpp)
target_link_libraries(twice PRIVATE twostroke Threads::Threads)
