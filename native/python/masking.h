// The recorder's twin of src/tapeline/masking.py, which explains the rules and supplies the words.
// Change both together: tests/record/test_masking.py compares them.
#pragma once

#include <array>
#include <set>
#include <string>
#include <string_view>

namespace tapeline {

enum class Word { kSecret, kSecretEnding, kAmbiguous, kQualifier, kDescriptor, kLookup, kKeyword };

struct Vocabulary {
  std::array<std::set<std::string, std::less<>>, static_cast<size_t>(Word::kKeyword) + 1> words;

  const auto& of(Word kind) const { return words[static_cast<size_t>(kind)]; }
  bool has(Word kind, std::string_view word) const { return of(kind).contains(word); }
};

// For any encoding that extends ASCII. Needs no GIL.
std::string mask_source(std::string_view text, const Vocabulary& vocabulary);

}  // namespace tapeline
