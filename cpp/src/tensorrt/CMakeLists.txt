target_sources(twostroke_objects PRIVATE absent.cpp)
