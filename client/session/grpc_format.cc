#include "client/session/grpc_format.h"

#include <charconv>
#include <cstdint>
#include <tuple>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace rdmad::session {
namespace {

constexpr size_t kGrpcPrefixBytes = 5;

// The grpc-timeout header holds at most eight digits. A longer timeout is not sent.
constexpr absl::Duration kLongestGrpcTimeout = absl::Seconds(99'999'999);

// The five bytes before a message: zero for "not compressed", then the size, big-endian.
std::string GrpcPrefix(size_t size_bytes) {
  std::string prefix(kGrpcPrefixBytes, '\0');
  for (size_t i = kGrpcPrefixBytes - 1; i > 0; --i, size_bytes >>= 8U) {
    prefix[i] = static_cast<char>(size_bytes & 0xffU);
  }
  return prefix;
}

// A '%' without two hexadecimal digits after it stands for itself.
std::string PercentDecode(absl::string_view text) {
  std::string decoded;
  while (!text.empty()) {
    uint8_t byte = 0;
    const bool is_escape =
        text.size() >= 3 && text[0] == '%' &&
        std::from_chars(&text[1], text.data() + 3, byte, 16).ptr == text.data() + 3;
    decoded += is_escape ? static_cast<char>(byte) : text[0];
    text.remove_prefix(is_escape ? 3 : 1);
  }
  return decoded;
}

}  // namespace

Http2Request EncodeGrpcRequest(const std::string& method, const google::protobuf::Message& request,
                               absl::Duration timeout) {
  Http2Request encoded = {.headers = {{":method", "POST"},
                                      {":scheme", "http"},
                                      {":path", method},
                                      {":authority", "rdmad"},
                                      {"content-type", "application/grpc"},
                                      {"te", "trailers"}},
                          .body = GrpcPrefix(request.ByteSizeLong())};
  const absl::Duration limit = absl::Ceil(timeout, absl::Seconds(1)) + absl::Seconds(1);
  if (limit <= kLongestGrpcTimeout) {
    encoded.headers.emplace_back("grpc-timeout", absl::StrCat(absl::ToInt64Seconds(limit), "S"));
  }
  std::ignore = request.AppendToString(&encoded.body);  // The daemon refuses one that is too large.
  return encoded;
}

std::optional<absl::Status> DecodeGrpcStatus(const Http2Response& response) {
  const auto status = response.fields.find("grpc-status");
  int code = 0;
  if (status == response.fields.end() || !absl::SimpleAtoi(status->second, &code)) {
    return std::nullopt;
  }
  const auto text = response.fields.find("grpc-message");
  return absl::Status(static_cast<absl::StatusCode>(code),
                      text == response.fields.end() ? "" : PercentDecode(text->second));
}

bool DecodeGrpcMessage(const Http2Response& response, google::protobuf::Message& message) {
  absl::string_view body = response.body;
  return body.size() >= kGrpcPrefixBytes &&
         absl::ConsumePrefix(&body, GrpcPrefix(body.size() - kGrpcPrefixBytes)) &&
         message.ParseFromArray(body.data(), static_cast<int>(body.size()));
}

}  // namespace rdmad::session
