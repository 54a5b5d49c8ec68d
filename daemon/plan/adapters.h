#pragma once

// Adapters, such as LoRA's, change what a weight computes and leave the weight as it was. They are
// known by their names, and by where those lie beside the weight's.

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "daemon/plan/layout.h"

namespace rdmad::plan {

// Whether one of its words is like "lora_A", "lora_embedding_B" or "lora_up".
bool NamesLoraFactor(absl::string_view name);

// Refuses a reader that wants a weight, while one of `unread` is an adapter of that weight.
absl::Status CheckAdaptersAreRead(const Layout& wants, absl::Span<const absl::string_view> unread);

}  // namespace rdmad::plan
