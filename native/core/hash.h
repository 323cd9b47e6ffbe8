// 64-bit keys for interning. Equal keys are taken for equal things: among a million different
// things, the odds of one collision are about 1 in 40 million.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

namespace tapeline {

inline uint64_t mix(uint64_t key, uint64_t word) {
  const auto product =
      static_cast<unsigned __int128>(key ^ 0x9e3779b97f4a7c15) * (word ^ 0xd6e8feb86659fd93);
  return static_cast<uint64_t>(product) ^ static_cast<uint64_t>(product >> 64);
}

inline uint64_t mix(uint64_t key, const void* address) {
  return mix(key, reinterpret_cast<uintptr_t>(address));
}

[[gnu::always_inline]] inline uint64_t mix(uint64_t key, std::string_view text) {
  const auto word_at = [&](size_t offset) {
    uint64_t word;
    std::memcpy(&word, text.data() + offset, sizeof word);
    return word;
  };
  key = mix(key, uint64_t{text.size()});
  if (text.size() < 8) {
    uint64_t word = 0;
    for (const unsigned char byte : text) word = word << 8 | byte;
    return mix(key, word);
  }
  for (size_t offset = 0; offset + 8 < text.size(); offset += 8) key = mix(key, word_at(offset));
  return mix(key, word_at(text.size() - 8));
}

}  // namespace tapeline
