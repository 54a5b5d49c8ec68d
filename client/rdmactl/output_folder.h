#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/rdmactl/model_config.h"
#include "client/rdmactl/output_file.h"
#include "client/rdmactl/sharding.h"

namespace rdmad::ctl {

// The folder that a pull writes in. It may hold another model or a user's own files, and other
// ranks may be writing the same version there.
class OutputFolder {
 public:
  OutputFolder(std::filesystem::path path, const Sharding& sharding, ConfigFiles configs);

  // Where this rank's weights go.
  std::filesystem::path weights_path() const { return path_ / weights_name_; }
  std::vector<std::string> config_paths() const;

  // Publishes the configuration and then the weights, once all are on disk. Returns warnings about
  // files that were replaced and backed up, and about other files that a loader would mistake for
  // part of this version.
  absl::StatusOr<std::vector<std::string>> Publish(OutputFile& weights) const;

 private:
  std::vector<std::string> ListMisleadingFiles() const;

  const std::filesystem::path path_;
  const ConfigFiles configs_;
  const std::string weights_name_;
};

}  // namespace rdmad::ctl
