#include "common/status.h"

#include <system_error>

#include "absl/strings/str_cat.h"

namespace rdmad {
namespace {

absl::Status Reword(const absl::Status& status, absl::string_view message) {
  absl::Status reworded(status.code(), message);
  status.ForEachPayload(
      [&](absl::string_view name, const absl::Cord& value) { reworded.SetPayload(name, value); });
  return reworded;
}

}  // namespace

absl::Status ErrnoError(int error_number, absl::string_view what) {
  // Some libraries fail without setting errno, and a failure must never become OK.
  if (error_number == 0) return absl::UnknownError(absl::StrCat(what, ": failed with no errno"));
  return {absl::ErrnoToStatusCode(error_number),
          absl::StrFormat("%s: %s (errno %d)", what, std::generic_category().message(error_number),
                          error_number)};
}

absl::Status WithContext(const absl::Status& status, absl::string_view context) {
  if (status.ok()) return status;
  return Reword(status, absl::StrCat(context, ": ", status.message()));
}

absl::Status WithAdvice(const absl::Status& status, absl::string_view advice) {
  if (status.ok()) return status;
  return Reword(status, absl::StrCat(status.message(), ". ", advice));
}

}  // namespace rdmad
