#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace rdmad {

bool IsUtf8(absl::string_view text);

// Returns valid UTF-8 that a terminal or a log shows as plain text on one line. Control
// characters, direction overrides and stray bytes become escapes; other Unicode is kept.
std::string Printable(absl::string_view text);

// Cuts `text` to about `max_bytes` between characters, and marks the cut with "...".
std::string Abbreviate(absl::string_view text, size_t max_bytes);

// A user's text as messages show it: printable, of bounded length, in single quotes.
std::string Quote(absl::string_view text);

// "a, b, c and 7 more", with at most `limit` items spelled out.
std::string ListSome(const std::vector<std::string>& items, size_t limit = 5);

// "1 tensor" or "3 tensors", for a noun whose plural adds an s.
std::string FormatCount(uint64_t count, absl::string_view noun);

// "rank 3" or "ranks 0-2, 7". `ranks` must be sorted.
std::string FormatRanks(const std::vector<int>& ranks);

}  // namespace rdmad
