#include "client/rdmactl/model_config.h"

#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "client/rdmactl/input_file.h"
#include "common/status.h"
#include "common/text.h"
#include "common/units.h"

namespace rdmad::ctl {
namespace {

namespace fs = std::filesystem;

// Lists of labels, or of each layer's quantisation, take a few megabytes.
constexpr uint64_t kMaxConfigBytes = 16 * kMiB;
constexpr absl::string_view kByteOrderMark = "\xEF\xBB\xBF";

std::vector<const char*> ConfigNames(bool adapter) {
  if (adapter) return {kAdapterConfig};
  return {kModelConfig, kGenerationConfig};
}

absl::StatusOr<std::string> ReadConfig(const fs::path& path) {
  RDMAD_ASSIGN_OR_RETURN(const Mapping file, MapFile(path));
  if (file.size_bytes() > kMaxConfigBytes) {
    return InvalidArgument("%s has %s, and a configuration may have at most %s",
                           Quote(path.string()), FormatBytes(file.size_bytes()),
                           FormatBytes(kMaxConfigBytes));
  }
  // transformers refuses a file that starts with a byte order mark.
  const absl::string_view text = absl::StripPrefix(TextOf(file), kByteOrderMark);
  if (!IsUtf8(text) || absl::StrContains(text, '\0')) {
    return InvalidArgument("%s is not text in UTF-8; save it so", Quote(path.string()));
  }
  return std::string(text);
}

}  // namespace

absl::StatusOr<ConfigFiles> ReadConfigFiles(const fs::path& folder, bool adapter) {
  ConfigFiles files;
  for (const char* name : ConfigNames(adapter)) {
    std::error_code ignored;
    if (!fs::exists(fs::symlink_status(folder / name, ignored))) continue;
    absl::StatusOr<std::string> text = ReadConfig(folder / name);
    if (!text.ok()) return WithAdvice(text.status(), "To push only the weights, move it away");
    files[name] = *std::move(text);
  }
  return files;
}

ConfigFiles TakeConfigFiles(std::map<std::string, std::string>& metadata) {
  ConfigFiles files;
  for (const char* name : ConfigNames(metadata.contains(kAdapterConfig))) {
    files.insert(metadata.extract(name));
  }
  return files;
}

}  // namespace rdmad::ctl
