// One bare gRPC call: an empty message and its answer, between two processes over a Unix socket.
//
//   round_trip_bench SOCKET
//
// Prints its median seconds.
#include <grpcpp/grpcpp.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <iostream>
#include <vector>

#include "common/check.h"
#include "common/clock.h"
#include "rdmad/v1/daemon.grpc.pb.h"

namespace rdmad::test {
namespace {

constexpr size_t kCalls = 10'000;

// The thread that polls also answers, which is gRPC's fastest way.
[[noreturn]] void Answer(const std::string& uri) {
  v1::Daemon::AsyncService service;
  grpc::ServerBuilder builder;
  builder.AddListeningPort(uri, grpc::InsecureServerCredentials()).RegisterService(&service);
  const auto queue = builder.AddCompletionQueue();
  const auto server = builder.BuildAndStart();
  while (true) {
    grpc::ServerContext context;
    v1::TrimRequest request;
    grpc::ServerAsyncResponseWriter<v1::TrimResponse> writer(&context);
    void* tag = nullptr;
    bool ok = false;
    service.RequestTrim(&context, &request, &writer, queue.get(), queue.get(), &request);
    RDMAD_CHECK(queue->Next(&tag, &ok));
    writer.Finish({}, grpc::Status::OK, &writer);
    RDMAD_CHECK(queue->Next(&tag, &ok));
  }
}

double TimeCalls(const std::string& uri) {
  const auto stub =
      v1::Daemon::NewStub(grpc::CreateChannel(uri, grpc::InsecureChannelCredentials()));
  std::vector<absl::Duration> times;
  for (size_t i = 0; i < kCalls; ++i) {
    const absl::Time start = MonotonicNow();
    grpc::ClientContext context;
    context.set_wait_for_ready(i == 0);
    v1::TrimResponse response;
    RDMAD_CHECK(stub->Trim(&context, {}, &response).ok());
    times.push_back(MonotonicNow() - start);
  }
  std::ranges::sort(times);
  return absl::ToDoubleSeconds(times[kCalls / 2]);
}

}  // namespace
}  // namespace rdmad::test

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: round_trip_bench SOCKET\n";
    return 2;
  }
  const std::string uri = std::string("unix:") + argv[1];
  if (fork() == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    rdmad::test::Answer(uri);
  }
  std::cout << rdmad::test::TimeCalls(uri) << '\n';
  return 0;
}
