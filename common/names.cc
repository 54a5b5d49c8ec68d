#include "common/names.h"

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "common/status.h"
#include "common/text.h"

namespace rdmad {
namespace {

constexpr size_t kMaxNameBytes = 255;

}  // namespace

absl::Status CheckCompoundName(absl::string_view what, absl::string_view name) {
  if (name.empty()) return InvalidArgument("the %s is empty; give it a name", what);
  if (name.size() > kMaxNameBytes) {
    return InvalidArgument("%s %s has %d bytes; use at most %d", what, Quote(name), name.size(),
                           kMaxNameBytes);
  }
  if (Printable(name) != name) {
    return InvalidArgument("%s %s has a control character or is not UTF-8; use plain text", what,
                           Quote(name));
  }
  for (const absl::string_view word : absl::StrSplit(name, '/')) {
    if (word.empty() || word == "." || word == "..") {
      return InvalidArgument(
          "%s %s looks like a path; use a name with no '.' or '..' part and no leading, trailing "
          "or doubled slash",
          what, Quote(name));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckName(absl::string_view what, absl::string_view name) {
  if (absl::StrContains(name, '/')) {
    return InvalidArgument("%s %s has a slash; use a name without one", what, Quote(name));
  }
  return CheckCompoundName(what, name);
}

}  // namespace rdmad
