#pragma once

#include <memory>
#include <string>

#include "common/pem.h"
#include "transports/tcp/tls.h"

namespace rdmad::test {

// A new key, and a certificate for it that is its own CA.
TlsFiles SelfSigned(const std::string& dns_name = kDaemonDnsName);

std::shared_ptr<tcp::Tls> TlsFrom(TlsFiles files, uint64_t bytes_per_key = tcp::Tls::kBytesPerKey);

}  // namespace rdmad::test
