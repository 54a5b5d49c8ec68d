#include "daemon/base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <array>
#include <memory>

#include <spdlog/pattern_formatter.h>
#include "absl/strings/str_replace.h"
#include "common/text.h"

namespace rdmad::inline base {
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

// Formats the message for use inside a JSON string. Printable has already escaped control
// characters, so only backslashes and quotes remain.
class JsonMessage final : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& entry, const std::tm& /*time*/,
              spdlog::memory_buf_t& line) override {
    const std::string text = absl::StrReplaceAll({entry.payload.data(), entry.payload.size()},
                                                 {{"\\", R"(\\)"}, {"\"", R"(\")"}});
    line.append(text.data(), text.data() + text.size());
  }
  std::unique_ptr<custom_flag_formatter> clone() const override {
    return std::make_unique<JsonMessage>();
  }
};

}  // namespace

std::optional<LogLevel> ParseLogLevel(absl::string_view name) {
  for (size_t i = 0; i < kLevels.size(); ++i) {
    if (kLevels[i].name == name) return static_cast<LogLevel>(i);
  }
  return std::nullopt;
}

void SetLogLevel(LogLevel level) { Logger().set_level(Native(level)); }

void SetLogFormat(LogFormat format) {
  if (format != LogFormat::kJson) return;
  auto formatter = std::make_unique<spdlog::pattern_formatter>(spdlog::pattern_time_type::utc);
  formatter->add_flag<JsonMessage>('*').set_pattern(
      R"({"time":"%Y-%m-%dT%H:%M:%S.%fZ","level":"%l","message":"%*"})");
  Logger().set_formatter(std::move(formatter));
}

void Log(LogLevel level, absl::string_view message) {
  if (!Logger().should_log(Native(level))) return;
  const std::string line = Printable(message);
  Logger().log(Native(level), spdlog::string_view_t(line));
}

}  // namespace rdmad::inline base
