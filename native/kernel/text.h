// Takes apart the text of the kernel's files.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <optional>
#include <string_view>

namespace tapeline::kernel {

inline std::string_view take_until(std::string_view& text, char separator) {
  const std::string_view first = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(first.size() + 1, text.size()));
  return first;
}

inline std::string_view take_line(std::string_view& text) { return take_until(text, '\n'); }

inline std::string_view take_word(std::string_view& text) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  return take_until(text, ' ');
}

inline void skip_words(std::string_view& text, int count) {
  while (count--) take_word(text);
}

template <class Number = uint64_t>
std::optional<Number> take_number(std::string_view& text, int base = 10) {
  std::string_view word = take_word(text);
  if (base == 16 && word.starts_with("0x")) word.remove_prefix(2);
  Number number;
  const auto error = std::from_chars(word.data(), word.data() + word.size(), number, base).ec;
  return error == std::errc() ? std::optional(number) : std::nullopt;
}

}  // namespace tapeline::kernel
