#pragma once

// The setting --encrypt.

#include <string>

#include "daemon/config/options.h"

namespace rdmad::config {

absl::Status SetEncrypt(const std::string& value, Options& options);

// What was given, or else `tcp` with --tls-dir and `none` without.
wire::Encryption EncryptionOf(const Options& options);

// Refuses other settings that would break what it promises.
absl::Status CheckEncrypt(const Options& options);

}  // namespace rdmad::config
