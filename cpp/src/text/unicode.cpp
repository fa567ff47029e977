#include "text/unicode.h"

#include <array>

namespace twostroke::text {
namespace {

// A printable byte of Latin-1 is its own character. The other 68 take those from U+0100 on, in order.
struct ByteAlphabet {
  std::array<char32_t, 256> character_of{};
  std::array<int, 256 + 68> byte_of{};  // -1 for a character that spells none

  constexpr ByteAlphabet() {
    byte_of.fill(-1);
    char32_t unused = 256;
    for (int byte = 0; byte < 256; ++byte) {
      const bool is_printable = (byte >= '!' && byte <= '~') || (byte >= 0xA1 && byte != 0xAD);
      character_of[byte] = is_printable ? byte : unused++;
      byte_of[character_of[byte]] = byte;
    }
  }
};

constexpr ByteAlphabet BYTE_ALPHABET;

}  // namespace

Character first_character(std::string_view bytes) {
  const unsigned char lead = bytes[0];
  if (lead < 0x80) return {lead, 1, true};
  if (lead < 0xC2 || lead > 0xF4) return {REPLACEMENT, 1, false};
  const size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  // The second byte's range rules out overlong forms, surrogates, and values past U+10FFFF.
  unsigned char lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  unsigned char highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  char32_t value = lead & (0x7F >> size);
  for (size_t index = 1; index < size; ++index) {
    const unsigned char byte = index < bytes.size() ? bytes[index] : 0;
    if (byte < lowest || byte > highest) return {REPLACEMENT, index, false};
    value = value << 6 | (byte & 0x3F);
    lowest = 0x80;
    highest = 0xBF;
  }
  return {value, size, true};
}

Character last_character(std::string_view text) {
  size_t start = text.size() - 1;
  while (continues_a_character(text[start])) --start;
  return first_character(text.substr(start));
}

std::optional<size_t> first_invalid_byte(std::string_view bytes) {
  for (size_t place = 0; place < bytes.size();) {
    const Character character = first_character(bytes.substr(place));
    if (!character.is_valid) return place;
    place += character.size;
  }
  return std::nullopt;
}

std::u32string to_utf32(std::string_view bytes) {
  std::u32string text;
  while (!bytes.empty()) {
    const Character character = first_character(bytes);
    text += character.value;
    bytes.remove_prefix(character.size);
  }
  return text;
}

std::string to_utf8(std::u32string_view text) {
  std::string bytes;
  for (const char32_t character : text) append_utf8(bytes, character);
  return bytes;
}

void append_utf8(std::string& text, char32_t character) {
  constexpr std::array<char32_t, 4> LEADS{0x00, 0xC0, 0xE0, 0xF0};
  const int following = character < 0x80 ? 0 : character < 0x800 ? 1 : character < 0x10000 ? 2 : 3;
  text += static_cast<char>(LEADS[following] | character >> 6 * following);
  for (int index = following - 1; index >= 0; --index) {
    text += static_cast<char>(0x80 | (character >> 6 * index & 0x3F));
  }
}

bool is_space(char32_t character) {
  constexpr std::u32string_view OTHERS = U"\t\n\v\f\r \x85\u00A0\u1680\u2028\u2029\u202F\u205F\u3000";
  return (character >= 0x2000 && character <= 0x200A) || OTHERS.find(character) != OTHERS.npos;
}

std::string_view without_leading_space(std::string_view text) {
  while (!text.empty() && is_space(first_character(text).value)) text.remove_prefix(first_character(text).size);
  return text;
}

std::string_view without_trailing_space(std::string_view text) {
  while (!text.empty() && is_space(last_character(text).value)) text.remove_suffix(last_character(text).size);
  return text;
}

std::string spell_bytes(std::string_view bytes) {
  std::string text;
  for (const unsigned char byte : bytes) append_utf8(text, BYTE_ALPHABET.character_of[byte]);
  return text;
}

std::optional<std::string> spelled_bytes(std::string_view token) {
  std::string bytes;
  for (const char32_t character : to_utf32(token)) {
    if (character >= BYTE_ALPHABET.byte_of.size() || BYTE_ALPHABET.byte_of[character] < 0) return std::nullopt;
    bytes += static_cast<char>(BYTE_ALPHABET.byte_of[character]);
  }
  return bytes;
}

}  // namespace twostroke::text
