target_sources(twostroke_objects PRIVATE backend.cpp kernels.cpp known_answers.cpp session.cpp state.cpp tied_head.cpp)

find_package(miniz 3 REQUIRED)
target_link_libraries(twostroke_objects PUBLIC miniz::miniz)
