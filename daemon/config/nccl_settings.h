#pragma once

#include <map>
#include <string>

#include "daemon/config/toml_file.h"

namespace rdmad::config {

// NCCL's settings, looked up as NCCL would in this process. An environment variable overrides the
// user's file (NCCL_CONF_FILE, or else ~/.nccl.conf), which overrides /etc/nccl.conf.
class NcclSettings {
 public:
  NcclSettings();

  // The text is empty if it is not set.
  GivenValue Find(const std::string& name) const;

 private:
  void ReadFile(const std::string& path);

  std::map<std::string, GivenValue> from_files_;
};

}  // namespace rdmad::config
