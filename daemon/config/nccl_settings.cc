#include "daemon/config/nccl_settings.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/environment.h"
#include "common/text.h"
#include "common/units.h"

namespace rdmad::config {
namespace {

constexpr size_t kMaxNcclFileBytes = kMiB;

}  // namespace

NcclSettings::NcclSettings() {
  const std::string named = GetVariable("NCCL_CONF_FILE");
  const std::string home = GetVariable("HOME");
  if (!named.empty()) {
    ReadFile(named);
  } else if (!home.empty()) {
    ReadFile(home + "/.nccl.conf");
  }
  ReadFile("/etc/nccl.conf");
}

GivenValue NcclSettings::Find(const std::string& name) const {
  // Even an empty variable hides the files. NOLINTNEXTLINE(concurrency-mt-unsafe): read at start.
  if (const char* text = std::getenv(name.c_str())) return {text, name};
  const auto found = from_files_.find(name);
  return found == from_files_.end() ? GivenValue() : found->second;
}

// Lines are NAME=VALUE, with no quotes and no `export`. The first line for a name wins.
void NcclSettings::ReadFile(const std::string& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return;
  std::ifstream file(path);
  std::string text(kMaxNcclFileBytes, '\0');
  text.resize(file.read(text.data(), std::ssize(text)).gcount());
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    const size_t equals = line.find('=');
    if (equals == absl::string_view::npos) continue;
    const std::string name(line.substr(0, equals));
    from_files_.try_emplace(
        name, GivenValue{std::string(absl::StripSuffix(line.substr(equals + 1), "\r")),
                         absl::StrCat(name, " in ", Printable(path))});
  }
}

}  // namespace rdmad::config
