#include "daemon/rpc/encryption.h"

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/text.h"

namespace rdmad::rpc {

std::string NameOf(wire::Encryption encryption) {
  switch (encryption) {
    case wire::ENCRYPT_NONE:
      return "none";
    case wire::ENCRYPT_TCP:
      return "tcp";
    case wire::ENCRYPT_ALL:
      return "all";
    default:
      return absl::StrCat("number ", static_cast<int>(encryption));  // From a later release.
  }
}

absl::Status CheckEncryption(const std::string& node, wire::Encryption encryption,
                             const wire::Request& request) {
  const bool leads_to_weights =
      request.has_hello() || request.has_connect() || request.has_read() || request.has_save();
  if (!leads_to_weights || request.encryption() == encryption) return absl::OkStatus();
  return FailedPrecondition(
      "node %s has --encrypt %s and node %s has --encrypt %s, so no weights pass between them; "
      "give every node the same --encrypt",
      Quote(node), NameOf(encryption), Quote(request.from().node()), NameOf(request.encryption()));
}

}  // namespace rdmad::rpc
