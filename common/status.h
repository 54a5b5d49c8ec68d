#pragma once

#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "absl/strings/string_view.h"

namespace rdmad {

// Builds an error of one code from a format: `return NotFound("no model %s", Quote(name));`.
struct ErrorFormatter {
  absl::StatusCode code;

  template <typename... Args>
  absl::Status operator()(const absl::FormatSpec<Args...>& format, const Args&... args) const {
    return {code, absl::StrFormat(format, args...)};
  }
};

// NOLINTBEGIN(readability-identifier-naming): these are called like functions.
inline constexpr ErrorFormatter Aborted{absl::StatusCode::kAborted};
inline constexpr ErrorFormatter AlreadyExists{absl::StatusCode::kAlreadyExists};
inline constexpr ErrorFormatter DataLoss{absl::StatusCode::kDataLoss};
inline constexpr ErrorFormatter DeadlineExceeded{absl::StatusCode::kDeadlineExceeded};
inline constexpr ErrorFormatter FailedPrecondition{absl::StatusCode::kFailedPrecondition};
inline constexpr ErrorFormatter Internal{absl::StatusCode::kInternal};
inline constexpr ErrorFormatter InvalidArgument{absl::StatusCode::kInvalidArgument};
inline constexpr ErrorFormatter NotFound{absl::StatusCode::kNotFound};
inline constexpr ErrorFormatter ResourceExhausted{absl::StatusCode::kResourceExhausted};
inline constexpr ErrorFormatter Unavailable{absl::StatusCode::kUnavailable};
// NOLINTEND(readability-identifier-naming)

// Returns "what: Connection refused (errno 111)". Where `what` is computed, save errno first.
absl::Status ErrnoError(int error_number, absl::string_view what);

// Returns "context: message", with the same code. OK stays OK.
absl::Status WithContext(const absl::Status& status, absl::string_view context);

// Returns "message. advice", with the same code. OK stays OK.
absl::Status WithAdvice(const absl::Status& status, absl::string_view advice);

}  // namespace rdmad

#define RDMAD_RETURN_IF_ERROR(expression)                                                  \
  do {                                                                                     \
    if (absl::Status rdmad_status = (expression); !rdmad_status.ok()) return rdmad_status; \
  } while (false)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define RDMAD_JOIN_TOKENS(a, b) a##b
#define RDMAD_JOIN(a, b) RDMAD_JOIN_TOKENS(a, b)
#define RDMAD_ASSIGN_OR_RETURN_VIA(result, target, ...) \
  auto result = (__VA_ARGS__);                          \
  if (!result.ok()) return std::move(result).status();  \
  target = *std::move(result)
#define RDMAD_ASSIGN_OR_RETURN(target, ...) \
  RDMAD_ASSIGN_OR_RETURN_VIA(RDMAD_JOIN(rdmad_result_, __COUNTER__), target, __VA_ARGS__)
// NOLINTEND(bugprone-macro-parentheses)
