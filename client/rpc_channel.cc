#include "client/rpc_channel.h"

#include <grpcpp/create_channel_posix.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/impl/codegen/proto_utils.h>

#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/interruption.h"
#include "client/patience.h"
#include "common/answered.h"
#include "common/status.h"

namespace rdmad::internal {
namespace {

using google::protobuf::Message;

std::shared_ptr<grpc::Channel> Adopt(UniqueFd socket) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  return grpc::CreateCustomInsecureChannelFromFd("rdmad", socket.Release(), arguments);
}

}  // namespace

struct RpcChannel::Stub {
  grpc::TemplatedGenericStub<Message, Message> generic;
};

RpcChannel::RpcChannel(UniqueFd socket)
    : stub_(new Stub{decltype(Stub::generic)(Adopt(std::move(socket)))}) {}

RpcChannel::~RpcChannel() = default;

absl::Status RpcChannel::Call(const Message& request, Message& response, absl::Duration timeout,
                              bool interruptible) {
  const std::string method = absl::StrCat(
      "/rdmad.v1.Daemon/", absl::StripSuffix(request.GetDescriptor()->name(), "Request"));
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
  grpc::Status status;
  const auto call = stub_->generic.PrepareUnaryCall(&context, method, request, &queue);
  call->StartCall();
  call->Finish(&response, &status, &status);
  void* tag = nullptr;
  bool ok = false;
  absl::Status interruption;
  const auto soon = [] { return absl::ToChronoTime(absl::Now() + kInterruptionInterval); };
  while (queue.AsyncNext(&tag, &ok, soon()) == grpc::CompletionQueue::TIMEOUT) {
    if (!interruptible || !interruption.ok()) continue;
    interruption = CheckNotInterrupted();
    if (!interruption.ok()) context.TryCancel();
  }

  if (status.ok() || context.GetServerTrailingMetadata().contains(kAnsweredTrailer)) {
    return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
  }
  RDMAD_RETURN_IF_ERROR(interruption);
  switch (status.error_code()) {
    case grpc::DEADLINE_EXCEEDED:
      return NoAnswer(timeout);
    case grpc::UNIMPLEMENTED:
      return absl::UnimplementedError(absl::StrCat("the daemon lacks ", method, "; upgrade it"));
    default:
      broken_ = true;
      return Unavailable(
          "lost the connection to the daemon (%s); check that it is running, and try again",
          status.error_message());
  }
}

}  // namespace rdmad::internal
