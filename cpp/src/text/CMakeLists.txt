target_sources(twostroke_objects PRIVATE codec.cpp)
