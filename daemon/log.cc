#include "daemon/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <array>
#include <memory>

#include "common/text.h"

namespace rdmad {
namespace {

struct LevelInfo {
  absl::string_view name;
  spdlog::level::level_enum native;
};

// In the order of the enumerators.
constexpr auto kLevels = std::to_array<LevelInfo>({{"debug", spdlog::level::debug},
                                                   {"info", spdlog::level::info},
                                                   {"warning", spdlog::level::warn},
                                                   {"error", spdlog::level::err},
                                                   {"off", spdlog::level::off}});

spdlog::level::level_enum Native(LogLevel level) {
  return kLevels.at(static_cast<size_t>(level)).native;
}

spdlog::logger& Logger() {
  static spdlog::logger logger("rdmad", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  return logger;
}

}  // namespace

std::optional<LogLevel> ParseLogLevel(absl::string_view name) {
  for (size_t i = 0; i < kLevels.size(); ++i) {
    if (kLevels[i].name == name) return static_cast<LogLevel>(i);
  }
  return std::nullopt;
}

void SetLogLevel(LogLevel level) { Logger().set_level(Native(level)); }

void Log(LogLevel level, absl::string_view message) {
  if (!Logger().should_log(Native(level))) return;
  const std::string line = Printable(message);
  Logger().log(Native(level), spdlog::string_view_t(line));
}

}  // namespace rdmad
