if(NOT TENSORRT_ROOT)
  target_sources(twostroke_objects PRIVATE absent.cpp)
  return()
endif()

# Only their headers are needed: the driver and TensorRT are opened when a tensorrt bundle is.
find_path(TENSORRT_INCLUDE_DIR NvInferRuntime.h PATHS ${TENSORRT_ROOT}/include
  PATH_SUFFIXES ${CMAKE_LIBRARY_ARCHITECTURE} NO_DEFAULT_PATH NO_CACHE
)
if(NOT TENSORRT_INCLUDE_DIR)
  message(FATAL_ERROR "${TENSORRT_ROOT} has no include/NvInferRuntime.h. Give an SDK, or a clone of NVIDIA/TensorRT.")
endif()
file(GLOB toolkits /usr/local/cuda* ${PROJECT_SOURCE_DIR}/../.venv/lib/*/site-packages/nvidia/cu*)
find_path(CUDA_INCLUDE_DIR crt/host_defines.h HINTS ENV CUDA_HOME PATHS ${toolkits}
  PATH_SUFFIXES include targets/x86_64-linux/include targets/sbsa-linux/include
)
if(NOT CUDA_INCLUDE_DIR)
  message(FATAL_ERROR "TensorRT's headers need CUDA's. Set CUDA_HOME to a toolkit, or run `make .venv/has-nvcc`.")
endif()

set(package ${PROJECT_SOURCE_DIR}/../twostroke)
add_library(tensorrt_headers INTERFACE)
target_include_directories(tensorrt_headers SYSTEM INTERFACE ${TENSORRT_INCLUDE_DIR} ${CUDA_INCLUDE_DIR})
target_include_directories(tensorrt_headers INTERFACE ${package})
set(TENSORRT_INCLUDE_DIR ${TENSORRT_INCLUDE_DIR} PARENT_SCOPE)

# Shipped kernels are called through this header, so they must have been built from it.
set(kernels_header ${package}/plugins/kernels/twostroke.h)
file(SHA256 ${kernels_header} digest)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${kernels_header})

target_sources(twostroke_objects PRIVATE
  backend.cpp check.cpp decoder.cpp device.cpp engines.cpp folder.cpp inputs.cpp kernels.cpp reference.cpp sampler.cpp
  state.cpp
)
target_compile_definitions(twostroke_objects PRIVATE TWOSTROKE_KERNELS_HEADER_SHA256="${digest}")
target_link_libraries(twostroke_objects PRIVATE tensorrt_headers)
