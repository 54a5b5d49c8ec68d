#pragma once

#include <map>
#include <string>

#include "daemon/config/toml_file.h"

namespace rdmad::config {

// NCCL's settings, found and read as NCCL would in this process's place. A variable beats the
// user's file, which is NCCL_CONF_FILE or else ~/.nccl.conf, and that beats /etc/nccl.conf.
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
