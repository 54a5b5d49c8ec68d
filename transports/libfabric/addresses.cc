#include "transports/libfabric/addresses.h"

#include <string_view>

#include "common/status.h"
#include "transports/fixed_record.h"

namespace rdmad::libfabric {
namespace {

// Both addresses start with this mark, then the endpoint's name. The name's length must be checked,
// because the provider takes no length and reads as many bytes as its own names have.
constexpr std::string_view kMark = "ofi2";

struct HolderRecord {
  uint64_t greeting_address;
  uint64_t greeting_key;
  SessionNumber session;
  uint32_t padding = 0;
};

// Checks the mark, sets `name`, and returns the bytes that follow the name.
absl::StatusOr<std::string> SplitName(const std::string& bytes, size_t name_bytes,
                                      std::string& name) {
  if (!bytes.starts_with(kMark) || bytes.size() < kMark.size() + name_bytes) {
    return InvalidArgument(
        "the peer's address is not one of this provider's; run the same release of rdmad, with the "
        "same --libfabric-provider, on both nodes");
  }
  name = bytes.substr(kMark.size(), name_bytes);
  return bytes.substr(kMark.size() + name_bytes);
}

}  // namespace

bool IsLater(SessionNumber a, SessionNumber b) {
  return static_cast<int32_t>(static_cast<uint32_t>(a) - static_cast<uint32_t>(b)) > 0;
}

absl::StatusOr<ReaderAddress> ReaderAddress::Decode(const std::string& bytes, size_t name_bytes) {
  ReaderAddress address;
  RDMAD_ASSIGN_OR_RETURN(const std::string rest, SplitName(bytes, name_bytes, address.name));
  for (size_t at = 0; at < rest.size(); at += sizeof(SessionNumber)) {
    RDMAD_ASSIGN_OR_RETURN(address.ended.emplace_back(),
                           DecodeRecord<SessionNumber>(rest.substr(at, sizeof(SessionNumber))));
  }
  return address;
}

std::string ReaderAddress::Encode() const {
  std::string bytes = std::string(kMark) + name;
  for (const SessionNumber number : ended) bytes += EncodeRecord(number);
  return bytes;
}

absl::StatusOr<HolderAddress> HolderAddress::Decode(const std::string& bytes, size_t name_bytes) {
  std::string name;
  RDMAD_ASSIGN_OR_RETURN(const std::string rest, SplitName(bytes, name_bytes, name));
  RDMAD_ASSIGN_OR_RETURN(const HolderRecord record, DecodeRecord<HolderRecord>(rest));
  return HolderAddress{std::move(name), record.session, record.greeting_address,
                       record.greeting_key};
}

std::string HolderAddress::Encode() const {
  return std::string(kMark) + name +
         EncodeRecord(HolderRecord{greeting_address, greeting_key, session});
}

}  // namespace rdmad::libfabric
