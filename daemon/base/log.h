#pragma once

#include <cstdint>
#include <optional>

#include "absl/strings/str_format.h"
#include "absl/strings/string_view.h"

namespace rdmad::inline base {

enum class LogLevel : uint8_t { kDebug, kInfo, kWarning, kError, kOff };

std::optional<LogLevel> ParseLogLevel(absl::string_view name);
void SetLogLevel(LogLevel level);

enum class LogFormat : uint8_t { kText, kJson };

// Call it before there are other threads.
void SetLogFormat(LogFormat format);

// Writes one line to standard error. Whatever the message holds stays text on that one line.
void Log(LogLevel level, absl::string_view message);

struct LogFormatter {
  LogLevel level;

  template <typename... Args>
  void operator()(const absl::FormatSpec<Args...>& format, const Args&... args) const {
    Log(level, absl::StrFormat(format, args...));
  }
};

// NOLINTBEGIN(readability-identifier-naming): these are called like functions.
inline constexpr LogFormatter LogDebug{LogLevel::kDebug};
inline constexpr LogFormatter LogInfo{LogLevel::kInfo};
inline constexpr LogFormatter LogWarning{LogLevel::kWarning};
inline constexpr LogFormatter LogError{LogLevel::kError};
// NOLINTEND(readability-identifier-naming)

}  // namespace rdmad::inline base
