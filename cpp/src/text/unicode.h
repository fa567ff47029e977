// UTF-8, and the few properties of characters that need no tables.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace twostroke::text {

constexpr char32_t REPLACEMENT = U'\uFFFD';

struct Character {
  char32_t value;  // REPLACEMENT if the bytes are invalid
  size_t size;     // in bytes. If they are invalid, as many as begin some character, and at least one.
  bool is_valid;
};

Character first_character(std::string_view bytes);  // of some bytes, not of none
Character last_character(std::string_view text);    // of valid text, not empty
std::optional<size_t> first_invalid_byte(std::string_view bytes);

inline bool continues_a_character(char byte) { return (byte & 0xC0) == 0x80; }

// Invalid bytes become REPLACEMENT, in the way that Unicode recommends and Rust follows.
std::u32string to_utf32(std::string_view bytes);
std::string to_utf8(std::u32string_view text);
void append_utf8(std::string& text, char32_t character);

// By Unicode's White_Space property.
bool is_space(char32_t character);
std::string_view without_leading_space(std::string_view text);
std::string_view without_trailing_space(std::string_view text);

// A byte-level vocabulary spells each byte as one printable character.
std::string spell_bytes(std::string_view bytes);
std::optional<std::string> spelled_bytes(std::string_view token);  // nothing if it has any other character

}  // namespace twostroke::text
