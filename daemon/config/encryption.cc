#include "daemon/config/encryption.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "common/status.h"
#include "common/text.h"
#include "transports/libfabric/libfabric_transport.h"

namespace rdmad::config {
namespace {

absl::Status CheckAllIsEncrypted(const Options& options) {
  if (!options.store.empty() || options.persist) {
    return InvalidArgument(
        "--encrypt all refuses the store, whose files are not encrypted; leave out --store and "
        "--persist, or use --encrypt tcp");
  }
  for (const std::string& transport : options.transports) {
    if (transport == "tcp") continue;
    return InvalidArgument(
        "--encrypt all refuses %s, which cannot be encrypted; leave it out of --transports, or use "
        "--encrypt tcp",
        transport);
  }
  return absl::OkStatus();
}

// A software libfabric provider sends over unencrypted sockets, and transfers would fall back to it
// if the encrypted TCP transport failed.
absl::Status CheckNoClearSockets(const Options& options) {
  const bool allowed =
      options.transports.empty() || std::ranges::count(options.transports, "libfabric") > 0;
  if (!allowed || !IsSoftwareProvider(options.libfabric_provider)) return absl::OkStatus();
  return InvalidArgument(
      "--libfabric-provider %s would send weights in clear, where --tls-dir has them encrypted; "
      "leave it out, or add --encrypt none",
      Quote(options.libfabric_provider));
}

}  // namespace

absl::Status SetEncrypt(const std::string& value, Options& options) {
  for (const auto& [name, encryption] : {std::pair("tcp", wire::ENCRYPT_TCP),
                                         {"all", wire::ENCRYPT_ALL},
                                         {"none", wire::ENCRYPT_NONE}}) {
    if (!absl::EqualsIgnoreCase(value, name)) continue;
    options.encrypt = encryption;
    return absl::OkStatus();
  }
  return InvalidArgument("%s is not tcp, all or none", Quote(value));
}

wire::Encryption EncryptionOf(const Options& options) {
  return options.encrypt.value_or(options.tls_dir.empty() ? wire::ENCRYPT_NONE : wire::ENCRYPT_TCP);
}

absl::Status CheckEncrypt(const Options& options) {
  const wire::Encryption encryption = EncryptionOf(options);
  if (encryption == wire::ENCRYPT_NONE) return absl::OkStatus();
  if (options.tls_dir.empty()) {
    return InvalidArgument(
        "--encrypt needs certificates; run `rdmactl certs DIR` and add --tls-dir DIR");
  }
  return encryption == wire::ENCRYPT_ALL ? CheckAllIsEncrypted(options)
                                         : CheckNoClearSockets(options);
}

}  // namespace rdmad::config
