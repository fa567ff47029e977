find_path(ONIGURUMA_INCLUDE_DIR oniguruma.h REQUIRED)
find_library(ONIGURUMA_LIBRARY onig REQUIRED)
find_path(UTF8PROC_INCLUDE_DIR utf8proc.h REQUIRED)
find_library(UTF8PROC_LIBRARY utf8proc REQUIRED)

set(sources
  added_tokens.cpp
  bpe.cpp
  cases.cpp
  codec.cpp
  decoder.cpp
  document.cpp
  normalizer.cpp
  pattern.cpp
  post_processor.cpp
  pre_tokenizer.cpp
  stops.cpp
  stream.cpp
  tokenizer.cpp
  unicode.cpp
)
target_sources(twostroke_objects PRIVATE ${sources})
target_include_directories(twostroke_objects SYSTEM PRIVATE ${ONIGURUMA_INCLUDE_DIR} ${UTF8PROC_INCLUDE_DIR})
target_link_libraries(twostroke_objects PUBLIC ${ONIGURUMA_LIBRARY} ${UTF8PROC_LIBRARY})

# These small files are compiled as one, since each would spend most of its time on the same headers.
set_target_properties(twostroke_objects PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${sources} TARGET_DIRECTORY twostroke_objects PROPERTIES UNITY_GROUP text)
