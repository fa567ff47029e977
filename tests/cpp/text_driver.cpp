// Runs the codec alone, for test_text.py: text-driver TOKENIZER_JSON JOB_JSON
//
// It writes a line of JSON for each of the job's texts, and then for each of its streams. Text is in hexadecimal.
#include <iostream>

#include "errors.h"
#include "files.h"
#include "text/codec.h"
#include "text/document.h"

namespace {

using namespace twostroke;

std::vector<std::string> strings_of(const text::Value& list) {
  std::vector<std::string> strings;
  for (const text::Value& item : list.items()) strings.push_back(item.string());
  return strings;
}

std::string in_hexadecimal(std::string_view bytes) {
  constexpr std::string_view DIGITS = "0123456789abcdef";
  std::string digits;
  for (const unsigned char byte : bytes) digits += {DIGITS[byte / 16], DIGITS[byte % 16]};
  return digits;
}

void print_ids(const std::optional<Tokens>& ids) {
  if (!ids) {
    std::cout << "null\n";
    return;
  }
  std::cout << "[";
  for (size_t index = 0; index < ids->size(); ++index) std::cout << (index ? "," : "") << (*ids)[index];
  std::cout << "]\n";
}

// Each token's piece, and whether the stream had stopped after it.
void print_pieces(const Codec& codec, const text::Value& job) {
  const auto stream = codec.stream(job["prompt"].tokens(), strings_of(job["stop"]), job["skip"].flag());
  const Tokens ids = job["ids"].tokens();
  std::cout << "[" << std::boolalpha;
  for (size_t index = 0; index < ids.size(); ++index) {
    const std::string piece = stream->push(ids[index], index + 1 == ids.size());
    std::cout << (index ? "," : "") << "[\"" << in_hexadecimal(piece) << "\"," << stream->stopped() << "]";
  }
  std::cout << "]\n";
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 3) fail("give a tokenizer.json and a job.");
  text::Document document(File(arguments[2], "").read());
  const text::Value job = document.root();
  const TextSettings settings{
      .tokenizer_class = job["settings"]["tokenizer_class"].string(),
      .split_special_tokens = job["settings"]["split_special_tokens"].flag(),
      .clean_up_spaces = job["settings"]["clean_up_spaces"].flag(),
      .refused_tokens = strings_of(job["settings"]["refused_tokens"]),
  };
  const auto codec = unchecked_codec(File(arguments[1], "").read(), settings);
  for (const text::Value& item : job["texts"].items()) print_ids(codec->encode(item.string(), job["limit"].number()));
  for (const text::Value& item : job["streams"].items()) print_pieces(*codec, item);
} catch (const Error& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
