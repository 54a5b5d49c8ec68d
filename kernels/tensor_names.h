#pragma once

// What tensors' names say. A name is a path of words, joined by dots.

#include <string>

#include "absl/strings/string_view.h"

namespace rdmad {

// The name less the words that DDP, torch.compile, activation checkpointing and FSDP1 put into it,
// at any depth. The last word is the tensor's own, and always stays.
std::string Unwrapped(absl::string_view name);

// "weight" and "layers.0." of "layers.0.weight". Together they make the name.
absl::string_view LastWord(absl::string_view name);
absl::string_view ModulePath(absl::string_view name);

// What follows `word` and its dot, where that is one of the name's words. Otherwise it is empty.
absl::string_view AfterWord(absl::string_view name, absl::string_view word);

// Whether a word, or a whole name, has a part such as "lora" or "ia3". Nearly every name of a model
// without adapters has none.
bool HasAdapterMark(absl::string_view text);

}  // namespace rdmad
