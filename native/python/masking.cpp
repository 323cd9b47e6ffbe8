#include "python/masking.h"

#include <algorithm>
#include <initializer_list>
#include <vector>

namespace tapeline {
namespace {

using Text = std::string_view;

constexpr Text kMask = "***";
constexpr int kDeepestText = 3;
constexpr size_t kLongestName = 80;

// Not <cctype>, whose answers depend on the program's locale.
bool is_upper(char c) { return c >= 'A' && c <= 'Z'; }
bool is_lower(char c) { return c >= 'a' && c <= 'z'; }
bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_ascii_letter(char c) { return is_upper(c) || is_lower(c) || is_digit(c) || c == '_'; }
bool is_letter(char c) { return is_ascii_letter(c) || c & 0x80; }

bool is_one_of(Text text, std::initializer_list<Text> choices) {
  return std::ranges::find(choices, text) != choices.end();
}

// Each of these takes the start off `rest`, and returns it.
Text take(Text& rest, size_t bytes) {
  const Text taken = rest.substr(0, bytes);
  rest.remove_prefix(taken.size());
  return taken;
}
Text take_any(Text& rest, Text bytes) { return take(rest, rest.find_first_not_of(bytes)); }
Text take_until(Text& rest, Text bytes) { return take(rest, rest.find_first_of(bytes)); }
template <class Test>
Text take_while(Text& rest, Test test) {
  return take(rest, std::ranges::find_if_not(rest, test) - rest.begin());
}
Text take_first_of(Text& rest, std::initializer_list<Text> starts) {
  for (const Text start : starts) {
    if (rest.starts_with(start)) return take(rest, start.size());
  }
  return {};
}

// The next part of a name, in lower case: "api" and then "key", of APIKey and of api_key.
std::string take_part(Text& name) {
  take_while(name, [](char c) { return !is_upper(c) && !is_lower(c); });
  Text rest = name;
  const size_t capitals = take_while(rest, is_upper).size();
  const size_t small = take_while(rest, is_lower).size();
  std::string part(take(name, capitals > 1 && small ? capitals - 1 : capitals + small));
  for (char& c : part) c |= 'a' - 'A';
  return part;
}

bool is_secret_name(Text name, const Vocabulary& words) {
  bool is_secret = false;
  for (std::string word, previous; !(word = take_part(name)).empty(); previous = word) {
    if (words.has(Word::kDescriptor, word)) {
      is_secret = false;
    } else if (words.has(Word::kAmbiguous, word)) {
      is_secret |= !words.has(Word::kQualifier, previous);
    } else {
      is_secret |= words.has(Word::kSecret, word) || words.has(Word::kSecret, previous + word) ||
                   std::ranges::any_of(words.of(Word::kSecretEnding),
                                       [&](Text ending) { return word.ends_with(ending); });
    }
  }
  return is_secret;
}

// Of what follows "://". A password may hold a slash, but a port is no password.
size_t credentials_bytes(Text url) {
  const Text authority = url.substr(0, url.find('/'));
  if (const size_t at = authority.rfind('@'); at && at != url.npos) return at;
  const size_t colon = authority.find(':');
  if (colon == url.npos) return 0;
  Text port = url.substr(colon + 1);
  take_while(port, is_digit);
  const size_t at = url.find('@', colon);
  return port.starts_with('/') || at == url.npos ? 0 : at;
}

std::string without_credentials(Text rest) {
  std::string masked(take(rest, rest.find("://")));
  while (!rest.empty()) {
    masked += take(rest, 3);
    Text stretch = take(rest, rest.find("://"));
    const size_t bytes = credentials_bytes(stretch.substr(0, stretch.find_first_of(" \t\r\n\"'")));
    masked.append(bytes ? kMask : "").append(stretch.substr(bytes));
  }
  return masked;
}

std::string blanked(Text body) {
  std::string masked;
  while (!body.empty()) {
    if (const Text line = take_until(body, "\r\n"); !line.empty()) {
      masked.append(kMask).append(line.ends_with('\\') && !body.empty() ? "\\" : "");
    }
    masked += take_any(body, "\r\n \t#");
  }
  return masked;
}

Text take_body(Text& rest, Text quote) {
  size_t end = 0;
  while (end < rest.size() && !rest.substr(end).starts_with(quote)) {
    if (quote.size() == 1 && (rest[end] == '\r' || rest[end] == '\n')) break;
    end += rest[end] != '\\' ? 1 : rest.substr(end).starts_with("\\\r\n") ? 3 : 2;
  }
  return take(rest, end);
}

Text take_comments(Text& rest) {
  const char* const start = rest.data();
  for (Text ahead = rest; ahead.starts_with('#'); take_any(ahead, " \t\r\n")) {
    take_until(ahead, "\r\n");
    rest = ahead;
  }
  return {start, rest.data()};
}

Text take_bare_value(Text& rest) {
  if (rest.starts_with('=') || rest.starts_with('{')) return {};
  return take_until(rest, " \t\r\n&;,\"'\\()[]");
}

Text bare_argument(Text rest) {
  if (take_first_of(rest, {"=", " "}).empty() || rest.starts_with('-')) return {};
  return take_bare_value(rest);
}

Text bare_setting(Text rest) {
  if (Text after = rest; !take_first_of(after, {"="}).empty()) {
    if (const Text value = take_bare_value(after); !value.empty()) return value;
  }
  take_any(rest, " \t");
  if (take_first_of(rest, {"=", ":"}).empty() || take_any(rest, " \t").empty()) return {};
  const Text value = take_bare_value(rest);
  return rest.empty() || rest[0] == '\r' || rest[0] == '\n' ? value : Text{};
}

Text compared_name(Text rest) {
  take_any(rest, " \t");
  if (take_first_of(rest, {"==", "!="}).empty()) return {};
  take_any(rest, " \t");
  return take_while(rest, [](char c) { return is_ascii_letter(c) || c == '.'; });
}

class Scanner {
 public:
  Scanner(Text text, int depth, const Vocabulary& words)
      : text_(text), rest_(text), copied_(text.data()), depth_(depth), words_(words) {}

  std::string run() {
    while (depth_ <= kDeepestText && !rest_.empty()) next_token();
    return masked_.append(copied_, text_.data() + text_.size());
  }

 private:
  struct Scope {
    bool is_secret = false, is_call = false, spares_string = false;
    bool in_value = false, lists_secret = false;
  };

  struct Previous {
    Text word = {};
    bool is_operand = false;
    Text secret_name = {};
    bool is_quoted = false, expects_value = false;

    bool is_secret() const { return !secret_name.empty(); }
    bool is_everyday() const { return is_one_of(secret_name, {"key", "token"}); }
  };

  void next_token() {
    const auto in_word = [&](char c) { return is_letter(c) || (depth_ && c == '-'); };
    if (depth_ && !take_first_of(rest_, {"\\n", "\\r", "\\t", "#"}).empty()) return;
    if (!take_first_of(rest_, {" ", "\t", "\f", "\\\r\n", "\\\n", "\\"}).empty()) return;
    if (rest_[0] == '#') {
      const Text comments = take_comments(rest_);
      replace(comments, Scanner(comments, 1, words_).run());
    } else if (in_word(rest_[0])) {
      on_word(take_while(rest_, in_word));
    } else if (rest_[0] == '"' || rest_[0] == '\'') {
      on_string(take_first_of(rest_, {"\"\"\"", "'''", "\"", "'"}));
    } else if (!take_first_of(rest_, {"\r", "\n"}).empty()) {
      if (scopes_.size() == 1) on_sign(";");
    } else {
      on_sign(take(rest_, is_one_of(rest_.substr(0, 2), {"==", "!=", "<=", ">=", ":=", "+="}) + 1));
    }
  }

  void replace(Text part, Text with) {
    masked_.append(copied_, part.data()).append(with);
    copied_ = part.data() + part.size();
    rest_ = text_.substr(copied_ - text_.data());
  }

  void on_word(Text word) {
    Scope& scope = scopes_.back();
    if (rest_.starts_with('"') || rest_.starts_with('\'')) {
      if (word.size() <= 2 && word.find_first_not_of("bfrtuBFRTU") == word.npos) return;
      if (depth_) take_first_of(rest_, {"'"});
    }
    if (previous_.is_secret()) {
      scope.in_value |= word == "or" || (word == "in" && !previous_.is_everyday());
    }
    const bool is_secret = is_secret_name(word, words_) ||
                           (scope.lists_secret && is_one_of(word, {"default", "value"}));
    previous_ = {word, !words_.has(Word::kKeyword, word), is_secret ? word : Text{}};
    if (!is_secret || !depth_) return;
    const bool takes_argument = word.starts_with("--") || word == "Bearer";
    const Text value = takes_argument ? bare_argument(rest_) : bare_setting(rest_);
    if (value.empty()) return;
    replace(value, kMask);
    scope.in_value = true;
  }

  void on_sign(Text sign) {
    Scope& scope = scopes_.back();
    const bool is_statement = scopes_.size() == 1;
    Previous following;
    if (is_one_of(sign, {"(", "[", "{"})) {
      const bool is_call = sign == "(" && previous_.is_operand;
      const bool is_secret =
          scope.is_secret || scope.in_value || (is_call && previous_.is_secret());
      const bool is_lookup = is_call && words_.has(Word::kLookup, previous_.word);
      const bool is_subscript = sign == "[" && previous_.is_operand;
      scopes_.push_back({is_secret && !is_subscript, is_call, is_lookup});
    } else if (is_one_of(sign, {")", "]", "}"})) {
      if (!is_statement) scopes_.pop_back();
      following = previous_.is_quoted ? previous_ : Previous{.is_operand = true};
    } else if (sign == "," && is_statement) {
      scope.lists_secret |= previous_.is_secret();
    } else if (sign == ",") {
      following.expects_value = previous_.is_quoted && (scope.is_call || !previous_.is_everyday());
      scope.lists_secret |= following.expects_value;
      scope.in_value = scope.spares_string = false;
    } else if (sign == ";" && is_statement) {
      scope = {};
    } else if (is_one_of(sign, {"=", ":", "==", "!=", ":=", "+="})) {
      scope.in_value |=
          previous_.is_secret() || (sign == "=" && is_statement && scope.lists_secret);
    }
    previous_ = following;
  }

  void on_string(Text quote) {
    Scope& scope = scopes_.back();
    const bool is_escaped = depth_ && quote.data() > text_.data() && quote.data()[-1] == '\\';
    const Text body = is_escaped ? take_until(rest_, "\"'\\\r\n") : take_body(rest_, quote);
    take_first_of(rest_, {Text(quote.data() - is_escaped, quote.size() + is_escaped)});
    const Text after = rest_;

    const bool is_spared = scope.spares_string || (scope.is_call && body.find(" -> ") != body.npos);
    const bool is_secret = ((scope.is_secret || scope.in_value) && !is_spared) ||
                           (previous_.expects_value && !body.starts_with('-')) ||
                           is_secret_name(compared_name(after), words_);
    replace(body, is_secret ? blanked(body) : Scanner(body, depth_ + 1, words_).run());
    rest_ = after;
    scope.spares_string = false;
    const auto in_name = [](char c) { return is_ascii_letter(c) || c == '.' || c == '-'; };
    const bool is_name = body.size() <= kLongestName && std::ranges::all_of(body, in_name) &&
                         is_secret_name(body, words_);
    previous_ = {{}, true, is_name ? body : Text{}, is_name};
  }

  const Text text_;
  Text rest_;
  const char* copied_;
  const int depth_;
  const Vocabulary& words_;
  std::string masked_;
  std::vector<Scope> scopes_{1};
  Previous previous_;
};

}  // namespace

std::string mask_source(std::string_view text, const Vocabulary& vocabulary) {
  const std::string without_urls = without_credentials(text);
  return Scanner(without_urls, 0, vocabulary).run();
}

}  // namespace tapeline
