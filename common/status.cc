#include "common/status.h"

#include <system_error>

#include "absl/strings/str_cat.h"

namespace rdmad {

absl::Status ErrnoError(int error_number, absl::string_view what) {
  // Some libraries fail without setting errno, and a failure must never become OK.
  if (error_number == 0) return absl::UnknownError(absl::StrCat(what, ": failed with no errno"));
  return {absl::ErrnoToStatusCode(error_number),
          absl::StrFormat("%s: %s (errno %d)", what, std::generic_category().message(error_number),
                          error_number)};
}

absl::Status WithContext(const absl::Status& status, absl::string_view context) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(context, ": ", status.message())};
}

absl::Status WithAdvice(const absl::Status& status, absl::string_view advice) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(status.message(), ". ", advice)};
}

}  // namespace rdmad
