#pragma once

// How a unary gRPC call is written in HTTP/2.

#include <google/protobuf/message.h>

#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/session/http2_session.h"

namespace rdmad::session {

// `method` is "/package.Service/Method". The server drops the call a little after `timeout`, so
// that it is the caller who notices first.
Http2Request EncodeGrpcRequest(const std::string& method, const google::protobuf::Message& request,
                               absl::Duration timeout);

// The status that the server ended the call with, if it gave one.
std::optional<absl::Status> DecodeGrpcStatus(const Http2Response& response);

// False unless the body is exactly one uncompressed message of that type.
bool DecodeGrpcMessage(const Http2Response& response, google::protobuf::Message& message);

}  // namespace rdmad::session
