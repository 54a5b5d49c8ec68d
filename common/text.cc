#include "common/text.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace rdmad {
namespace {

constexpr size_t kMaxQuotedBytes = 200;

struct Character {
  uint32_t code_point;
  size_t size_bytes;
};

bool IsContinuation(char byte) { return (static_cast<uint8_t>(byte) & 0xC0U) == 0x80; }

// Decodes the first character of a non-empty `text`, if it is well formed.
std::optional<Character> Decode(absl::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return Character{lead, 1};
  if (lead < 0xC0 || lead >= 0xF8) return std::nullopt;
  const size_t size = 2 + (lead >= 0xE0 ? 1 : 0) + (lead >= 0xF0 ? 1 : 0);
  if (text.size() < size) return std::nullopt;
  uint32_t code_point = lead & (0x7FU >> size);
  for (const char byte : text.substr(1, size - 1)) {
    if (!IsContinuation(byte)) return std::nullopt;
    code_point = code_point << 6U | (static_cast<uint8_t>(byte) & 0x3FU);
  }
  constexpr std::array<uint32_t, 5> kSmallestOfSize = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code_point >= 0xD800 && code_point <= 0xDFFF;
  if (code_point < kSmallestOfSize[size] || code_point > 0x10FFFF || surrogate) return std::nullopt;
  return Character{code_point, size};
}

bool SteersTerminal(uint32_t c) {
  const bool control = c < 0x20 || (c >= 0x7F && c <= 0x9F);
  const bool separator_or_direction = (c >= 0x2028 && c <= 0x202E) || (c >= 0x2066 && c <= 0x2069);
  return control || separator_or_direction;
}

}  // namespace

bool IsUtf8(absl::string_view text) {
  while (!text.empty()) {
    const std::optional<Character> character = Decode(text);
    if (!character) return false;
    text.remove_prefix(character->size_bytes);
  }
  return true;
}

std::string Printable(absl::string_view text) {
  std::string result;
  while (!text.empty()) {
    const std::optional<Character> character = Decode(text);
    const size_t size = character ? character->size_bytes : 1;
    if (!character) {
      absl::StrAppendFormat(&result, "\\x%02x", static_cast<uint8_t>(text[0]));
    } else if (SteersTerminal(character->code_point)) {
      absl::StrAppendFormat(&result, "\\u%04x", character->code_point);
    } else {
      result.append(text.data(), size);
    }
    text.remove_prefix(size);
  }
  return result;
}

std::string Abbreviate(absl::string_view text, size_t max_bytes) {
  if (text.size() <= max_bytes) return std::string(text);
  size_t end = max_bytes;
  while (end > 0 && IsContinuation(text[end])) --end;
  return absl::StrCat(text.substr(0, end), "...");
}

std::string Quote(absl::string_view text) {
  return absl::StrCat("'", Printable(Abbreviate(text, kMaxQuotedBytes)), "'");
}

std::string ListSome(const std::vector<std::string>& items, size_t limit) {
  const auto shown = static_cast<std::ptrdiff_t>(std::min(items.size(), limit));
  std::string result = absl::StrJoin(items.begin(), items.begin() + shown, ", ");
  if (items.size() > limit) absl::StrAppend(&result, " and ", items.size() - limit, " more");
  return result;
}

std::string FormatCount(uint64_t count, absl::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string FormatRanks(const std::vector<int>& ranks) {
  std::vector<std::string> spans;
  for (size_t first = 0; first < ranks.size();) {
    size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    spans.push_back(first == last ? absl::StrCat(ranks[first])
                                  : absl::StrCat(ranks[first], "-", ranks[last]));
    first = last + 1;
  }
  return absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ", ListSome(spans, 16));
}

}  // namespace rdmad
