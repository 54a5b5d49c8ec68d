#pragma once

// The setting --encrypt.

#include <string>

#include "daemon/config/options.h"

namespace rdmad::config {

absl::Status SetEncrypt(const std::string& value, Options& options);

// The value of --encrypt. The default is `tcp` with --tls-dir, and `none` without.
wire::Encryption EncryptionOf(const Options& options);

// Refuses settings that would let weights travel in clear despite --encrypt.
absl::Status CheckEncrypt(const Options& options);

}  // namespace rdmad::config
