#pragma once

// The HTTP/2 encoding of a unary gRPC call.

#include <google/protobuf/message.h>

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/session/http2_session.h"

namespace rdmad::session {

// `method` is "/package.Service/Method". The server's deadline is set slightly later than
// `timeout`, so that the caller times out first.
Http2Request EncodeGrpcRequest(const std::string& method, const google::protobuf::Message& request,
                               absl::Duration timeout);

// The status that the server ended the call with, if it gave one.
std::optional<absl::Status> DecodeGrpcStatus(const Http2Response& response);

// Returns false unless the body is exactly one uncompressed message of `message`'s type.
bool DecodeGrpcMessage(const Http2Response& response, google::protobuf::Message& message);

}  // namespace rdmad::session
