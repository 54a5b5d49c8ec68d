#include "client/session/rpc_channel.h"

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/process/interruption.h"
#include "client/session/grpc_format.h"
#include "client/session/patience.h"
#include "common/answered.h"
#include "common/clock.h"
#include "common/random.h"
#include "common/status.h"

namespace rdmad::session {

RpcChannel::RpcChannel(UniqueFd socket)
    : name_(absl::StrCat(absl::Hex(SecureRandom()))), http2_(std::move(socket)) {}

absl::Status RpcChannel::Call(const google::protobuf::Message& request,
                              google::protobuf::Message& response, absl::Duration timeout,
                              bool interruptible) {
  RDMAD_RETURN_IF_ERROR(CheckNotForked());
  const std::string method = absl::StrCat(
      "/rdmad.v1.Daemon/", absl::StripSuffix(request.GetDescriptor()->name(), "Request"));
  Http2Stream stream = {.request = EncodeGrpcRequest(method, request, timeout)};
  stream.request.headers.emplace_back(kCallerHeader, name_);
  const absl::Time deadline = MonotonicNow() + timeout;
  RDMAD_RETURN_IF_ERROR(Exchange(stream, timeout, interruptible));

  const std::optional<absl::Status> status = DecodeGrpcStatus(stream.response);
  if (status && status->ok()) {
    if (DecodeGrpcMessage(stream.response, response)) return absl::OkStatus();
    return Break("its answer is malformed");
  }
  if (status && stream.response.fields.contains(kAnsweredTrailer)) return *status;
  if (status && absl::IsUnimplemented(*status)) {
    return absl::UnimplementedError(absl::StrCat("the daemon lacks ", method, "; upgrade it"));
  }
  // The daemon's gRPC server drops an overdue call. If this process was stopped, we see that before
  // our own timeout, and the connection is still good.
  if (MonotonicNow() >= deadline && !http2_.closed()) return NoAnswer(timeout);
  if (status) return Break(status->message());
  return Break(stream.failure.ok() ? "its answer has no status" : stream.failure.message());
}

absl::Status RpcChannel::Exchange(Http2Stream& stream, absl::Duration timeout, bool interruptible) {
  const absl::Time deadline = MonotonicNow() + timeout;
  http2_.Begin(stream);
  while (
      !http2_.Await(stream, std::min(deadline, MonotonicNow() + process::kInterruptionInterval))) {
    const bool is_late = MonotonicNow() >= deadline;
    absl::Status reason = is_late ? NoAnswer(timeout) : absl::OkStatus();
    if (interruptible && !is_late) {
      reason = process::CheckNotInterrupted();
      // The check may have run a signal handler that forked.
      RDMAD_RETURN_IF_ERROR(CheckNotForked());
    }
    if (reason.ok()) continue;
    // Prefer an answer that arrived meanwhile: it may hold a loan, which the caller must release.
    if (http2_.Await(stream, absl::InfinitePast())) break;
    http2_.Cancel(stream);
    if (!stream.ended) return reason;
  }
  return absl::OkStatus();
}

absl::Status RpcChannel::Break(absl::string_view cause) {
  broken_ = true;
  return Unavailable(
      "lost the connection to the daemon (%s); check that it is running, and try again", cause);
}

}  // namespace rdmad::session
