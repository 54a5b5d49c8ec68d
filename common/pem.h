#pragma once

// Certificates and keys in PEM files, for the daemon that uses them and the command that makes
// them.

#include <openssl/evp.h>
#include <openssl/x509.h>

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace rdmad {

// The file names in a Kubernetes TLS Secret, so that a Secret can be mounted unchanged.
inline constexpr const char* kCaFile = "ca.crt";
inline constexpr const char* kCertificateFile = "tls.crt";
inline constexpr const char* kKeyFile = "tls.key";

// A daemon's certificate has this DNS name, whatever its node is called.
inline constexpr const char* kDaemonDnsName = "rdmad";

// File contents in PEM form, which have been checked to belong together.
struct TlsFiles {
  std::string ca;
  std::string certificate;  // This and `key` are empty if etcd needs no client certificate.
  std::string key;

  bool operator==(const TlsFiles&) const = default;
};

template <auto Free>
struct CallFree {
  void operator()(auto* handle) const { Free(handle); }
};

// The one owner of an OpenSSL handle.
template <typename T, auto Free>
using Owned = std::unique_ptr<T, CallFree<Free>>;

using Certificate = Owned<X509, X509_free>;
using PrivateKey = Owned<EVP_PKEY, EVP_PKEY_free>;

// In this function and those below, `name` is the file's name, which errors quote.
absl::StatusOr<std::string> ReadPemFile(const std::filesystem::path& folder, const char* name);

// Returns at least one certificate. A truncated file is an error.
absl::StatusOr<std::vector<Certificate>> ParseCertificates(const std::string& pem,
                                                           const char* name);

// Never asks for a passphrase.
absl::StatusOr<PrivateKey> ParsePrivateKey(const std::string& pem, const char* name);

absl::Time ValidFrom(const X509& certificate);
absl::Time ValidUntil(const X509& certificate);
absl::Status CheckDates(const X509& certificate, const char* name);

// "2031-04-09T17:00:00Z".
std::string FormatDate(absl::Time time);

}  // namespace rdmad
