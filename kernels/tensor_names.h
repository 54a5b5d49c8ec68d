#pragma once

// Parsing of tensor names. A name is a path of words, joined by dots.

#include <string>

#include "absl/strings/string_view.h"

namespace rdmad {

// Removes the words that DDP, torch.compile, activation checkpointing and FSDP1 insert, at any
// depth. The last word is the tensor's own, and always stays.
std::string Unwrapped(absl::string_view name);

// For "layers.0.weight", LastWord is "weight" and ModulePath is "layers.0.".
absl::string_view LastWord(absl::string_view name);
absl::string_view ModulePath(absl::string_view name);

// Returns what follows `word` and its dot, or "" if `word` is not one of the name's words.
absl::string_view AfterWord(absl::string_view name, absl::string_view word);

// Returns whether `text` has a part, between dots or underscores, such as "lora" or "ia3". Such
// parts are very rare in a model without adapters.
bool HasAdapterMark(absl::string_view text);

}  // namespace rdmad
