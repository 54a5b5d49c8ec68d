#include "kernels/tensor_names.h"

namespace rdmad {
namespace {

bool IsWrapper(absl::string_view word) {
  return word == "module" || word == "_orig_mod" || word == "_checkpoint_wrapped_module" ||
         word == "_fsdp_wrapped_module";
}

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

}  // namespace rdmad
