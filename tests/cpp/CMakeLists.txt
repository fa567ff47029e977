# Programs that the tests run. Each is linked to the library's own objects.
add_executable(text-driver text_driver.cpp)
target_link_libraries(text-driver PRIVATE twostroke_objects)

if(TENSORRT_ROOT)
  add_subdirectory(stand_in)
endif()

add_executable(choose choose.cpp)
target_link_libraries(choose PRIVATE twostroke_objects)

add_executable(library library.cpp)
target_link_libraries(library PRIVATE twostroke::twostroke Threads::Threads)
target_compile_options(library PRIVATE -UNDEBUG)
