#pragma once

// An adapter, such as LoRA, changes what a layer computes without changing the layer's weight.
// Adapters are recognised by their tensor names, and by how those relate to the weight's name.

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "daemon/plan/layout.h"

namespace rdmad::plan {

// Whether a dot-separated word of `name` is like "lora_A", "lora_embedding_B" or "lora_up".
bool NamesLoraFactor(absl::string_view name);

// Returns an error if the reader wants a weight but leaves an adapter of that weight `unread`.
absl::Status CheckAdaptersAreRead(const Layout& wants, absl::Span<const absl::string_view> unread);

}  // namespace rdmad::plan
