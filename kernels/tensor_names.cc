#include "kernels/tensor_names.h"

#include <array>

#include "absl/container/flat_hash_set.h"

namespace rdmad {
namespace {

bool IsWrapper(absl::string_view word) {
  return word == "module" || word == "_orig_mod" || word == "_checkpoint_wrapped_module" ||
         word == "_fsdp_wrapped_module";
}

// A tensor beside a weight is an adapter if its name has one of these parts. Most are the names of
// PEFT's methods.
constexpr auto kAdapterMarks = std::to_array<absl::string_view>(
    {"DoRA",    "LoRA",     "adamss",  "adapter",   "adapters",  "beft",     "boft",
     "c3a",     "deft",     "delora",  "dora",      "fourierft", "frod",     "glora",
     "gralora", "hada",     "hira",    "hra",       "ia3",       "lily",     "lokr",
     "lora",    "loraA",    "loraB",   "magnitude", "miss",      "oft",      "osf",
     "paca",    "peanut",   "poly",    "psoft",     "pvera",     "randlora", "road",
     "shira",   "tinylora", "unilora", "vblora",    "vera",      "waveft"});

}  // namespace

std::string Unwrapped(absl::string_view name) {
  std::string plain;
  plain.reserve(name.size());
  for (size_t dot = name.find('.'); dot != absl::string_view::npos; dot = name.find('.')) {
    if (!IsWrapper(name.substr(0, dot))) plain.append(name.data(), dot + 1);
    name.remove_prefix(dot + 1);
  }
  return plain.append(name.begin(), name.end());
}

absl::string_view LastWord(absl::string_view name) { return name.substr(ModulePath(name).size()); }

absl::string_view ModulePath(absl::string_view name) {
  const size_t dot = name.rfind('.');
  return name.substr(0, dot == absl::string_view::npos ? 0 : dot + 1);
}

absl::string_view AfterWord(absl::string_view name, absl::string_view word) {
  for (size_t at = name.find(word); at != absl::string_view::npos; at = name.find(word, at + 1)) {
    const size_t end = at + word.size();
    if ((at == 0 || name[at - 1] == '.') && end < name.size() && name[end] == '.') {
      return name.substr(end + 1);
    }
  }
  return {};
}

bool HasAdapterMark(absl::string_view text) {
  static const auto* marks =
      new absl::flat_hash_set<absl::string_view>(kAdapterMarks.begin(), kAdapterMarks.end());
  for (size_t start = 0, end = 0; start < text.size(); start = ++end) {
    while (end < text.size() && text[end] != '_' && text[end] != '.') ++end;
    if (marks->contains(text.substr(start, end - start))) return true;
  }
  return false;
}

}  // namespace rdmad
