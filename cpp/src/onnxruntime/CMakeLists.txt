target_sources(twostroke_objects PRIVATE backend.cpp)
