cmake_minimum_required(VERSION 3.25)

file(READ ../twostroke/version.py version_file)
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_file}")
project(twostroke VERSION ${version} LANGUAGES CXX)

option(TWOSTROKE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(TWOSTROKE_TESTS "Build the programs that tests/cpp runs" OFF)
set(TENSORRT_ROOT "" CACHE PATH "A TensorRT SDK, to run tensorrt bundles")

include(CMakePackageConfigHelpers)

find_package(nlohmann_json 3.11 REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)
find_package(Threads REQUIRED)
find_path(ONNXRUNTIME_INCLUDE_DIR onnxruntime_c_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
find_library(ONNXRUNTIME_LIBRARY onnxruntime REQUIRED)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra)
if(TWOSTROKE_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1 -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
elseif(NOT CMAKE_BUILD_TYPE)
  add_compile_options(-O2)
endif()

# The library's code, which the tests' programs link to as well.
add_library(twostroke_objects OBJECT
  src/batch.cpp
  src/bundle.cpp
  src/cores.cpp
  src/files.cpp
  src/generation.cpp
  src/json.cpp
  src/model.cpp
  src/sampling.cpp
  src/settings.cpp
)
target_include_directories(twostroke_objects PUBLIC include src)
target_include_directories(twostroke_objects SYSTEM PUBLIC ${ONNXRUNTIME_INCLUDE_DIR})
target_compile_definitions(twostroke_objects PUBLIC TWOSTROKE_VERSION="${PROJECT_VERSION}")
target_link_libraries(twostroke_objects
  PUBLIC nlohmann_json::nlohmann_json OpenSSL::Crypto Threads::Threads ${ONNXRUNTIME_LIBRARY} ${CMAKE_DL_LIBS}
)
# The sampler must round as numpy does, and its loops must be vectorized.
set_source_files_properties(src/sampling.cpp PROPERTIES COMPILE_OPTIONS "-ffp-contract=off;-fno-trapping-math;-O3")
add_subdirectory(src/onnxruntime)
add_subdirectory(src/tensorrt)
add_subdirectory(src/text)

add_library(twostroke SHARED)
add_library(twostroke::twostroke ALIAS twostroke)
target_link_libraries(twostroke PRIVATE twostroke_objects)
target_include_directories(twostroke PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_features(twostroke INTERFACE cxx_std_17)
set_target_properties(twostroke PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

add_executable(twostroke-generate app/arguments.cpp app/main.cpp app/output.cpp app/prompts.cpp)
target_include_directories(twostroke-generate PRIVATE src)
target_include_directories(twostroke-generate SYSTEM PRIVATE ${UTF8PROC_INCLUDE_DIR})
target_link_libraries(twostroke-generate PRIVATE twostroke nlohmann_json::nlohmann_json ${UTF8PROC_LIBRARY})

# CMake's own run path for a build ends with an empty entry, which would load libraries from the current folder.
set_target_properties(twostroke twostroke-generate PROPERTIES
  BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN;$ORIGIN/../lib" INSTALL_RPATH_USE_LINK_PATH ON
)

# An install is a folder that works wherever it is copied: it holds every library that is not the system's own.
install(TARGETS twostroke EXPORT twostroke RUNTIME_DEPENDENCY_SET dependencies LIBRARY DESTINATION lib)
install(TARGETS twostroke-generate RUNTIME DESTINATION bin)
install(RUNTIME_DEPENDENCY_SET dependencies
  PRE_EXCLUDE_REGEXES "^libcuda\\." "^libnvinfer"
  POST_EXCLUDE_REGEXES "^/lib" "^/usr/lib"
  LIBRARY DESTINATION lib
)
install(CODE [[
  set(prefix "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}")
  file(RPATH_SET FILE "${prefix}/lib/$<TARGET_FILE_NAME:twostroke>" NEW_RPATH "$ORIGIN")
  file(RPATH_SET FILE "${prefix}/bin/twostroke-generate" NEW_RPATH "$ORIGIN/../lib")
]])
install(DIRECTORY include/ DESTINATION include)
install(EXPORT twostroke NAMESPACE twostroke:: FILE twostrokeConfig.cmake DESTINATION lib/cmake/twostroke)
write_basic_package_version_file(twostrokeConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/twostrokeConfigVersion.cmake DESTINATION lib/cmake/twostroke)
export(EXPORT twostroke NAMESPACE twostroke:: FILE twostrokeConfig.cmake)

if(TWOSTROKE_TESTS)
  add_subdirectory(../tests/cpp tests)
endif()
