#include "daemon/edge/grpc_etcd.h"

#include <grpcpp/generic/generic_stub.h>

#include <thread>
#include <utility>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "common/status.h"
#include "common/thread_pool.h"
#include "common/units.h"
#include "daemon/edge/completion_loop.h"
#include "daemon/edge/grpc_security.h"

namespace rdmad::edge {
namespace {

// Above a page of the largest records that etcd takes by default.
constexpr int kMaxMessageBytes = 512 * kMiB;

grpc::ByteBuffer ToBuffer(const std::string& bytes) {
  const grpc::Slice slice(bytes);
  return {&slice, 1};
}

absl::StatusOr<std::string> FromBuffer(const grpc::ByteBuffer& buffer) {
  grpc::Slice slice;
  if (!buffer.DumpToSingleSlice(&slice).ok()) return Unavailable("its answer has no message");
  return std::string(slice.begin(), slice.end());
}

class Client final : public rpc::EtcdClient {
 public:
  explicit Client(const TlsFolder* tls) : tls_(tls) {}

  ~Client() override {
    gate_.Close();
    queue_.Shutdown();
    thread_.join();
  }

  std::unique_ptr<rpc::EtcdConnection> Connect(const HostPort& member) override;

 private:
  class Connection;
  class Stream;

  // Kept alive by whichever operation is under way.
  struct Exchange {
    // Without this, a member that is cut off from the rest would keep a silent watch open.
    Exchange() { context.AddMetadata("hasleader", "true"); }

    grpc::ClientContext context;
    std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream;
    grpc::ByteBuffer message;
    grpc::Status status;
    Reply<std::string> reply;
  };
  using ExchangeRef = std::shared_ptr<Exchange>;

  absl::Status Explain(const grpc::Status& status) const {
    const std::string text = status.error_message();
    if (status.error_code() == grpc::DEADLINE_EXCEEDED) return Unavailable("no answer in time");
    if (status.ok()) return Unavailable("it ended the watch");
    if (status.error_code() == grpc::UNIMPLEMENTED) {
      return Unavailable("it is not etcd; give --join the client ports of etcd's members");
    }
    if (status.error_code() != grpc::UNAVAILABLE || absl::StartsWith(text, "etcdserver:")) {
      return {static_cast<absl::StatusCode>(status.error_code()), text};
    }
    return Unavailable("%s", ExplainConnectionError(text, tls_, "--etcd-tls-dir"));
  }

  // Starts an operation of the watch. If the operation fails, the watch's reply gets the reason.
  void Step(const ExchangeRef& watch, absl::FunctionRef<void(void* tag)> operation, Task then) {
    gate_.IfOpen([&] {
      operation(NewTag([this, watch, then = std::move(then)](bool ok) mutable {
        if (ok) return std::move(then)();
        gate_.IfOpen([&] {
          watch->stream->Finish(&watch->status, NewTag([this, watch](bool) {
            watch->reply(Explain(watch->status));
          }));
        });
      }));
    });
  }

  void Read(const ExchangeRef& watch) {
    Step(
        watch, [&](void* tag) { watch->stream->Read(&watch->message, tag); },
        [watch] { watch->reply(FromBuffer(watch->message)); });
  }

  const TlsFolder* const tls_;
  Gate gate_;
  grpc::CompletionQueue queue_;
  std::thread thread_ = StartThread("rdmad-etcd", [this] { RunCompletions(queue_); });
};

class Client::Stream final : public rpc::EtcdWatch {
 public:
  Stream(Client& client, ExchangeRef watch) : client_(client), watch_(std::move(watch)) {}
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() override { watch_->context.TryCancel(); }

  void Next(Reply<std::string> reply) override {
    watch_->reply = std::move(reply);
    client_.Read(watch_);
  }

 private:
  Client& client_;
  const ExchangeRef watch_;
};

class Client::Connection final : public rpc::EtcdConnection {
 public:
  Connection(Client& client, const HostPort& member)
      : client_(client), stub_(OpenChannel(member, client.tls_, "", kMaxMessageBytes)) {}

  void Call(const std::string& method, const std::string& request, absl::Duration timeout,
            Reply<std::string> reply) override {
    const auto call = std::make_shared<Exchange>();
    call->reply = std::move(reply);
    call->context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
    // The reader lives in the call's arena, so releasing it here leaks nothing.
    auto* reader =
        stub_.PrepareUnaryCall(&call->context, method, ToBuffer(request), &client_.queue_)
            .release();
    reader->StartCall();
    reader->Finish(&call->message, &call->status, NewTag([&client = client_, call](bool) {
      call->reply(call->status.ok() ? FromBuffer(call->message) : client.Explain(call->status));
    }));
  }

  std::unique_ptr<rpc::EtcdWatch> Watch(const std::string& request,
                                        Reply<std::string> reply) override {
    const auto watch = std::make_shared<Exchange>();
    watch->reply = std::move(reply);
    watch->stream =
        stub_.PrepareCall(&watch->context, "/etcdserverpb.Watch/Watch", &client_.queue_);
    client_.Step(
        watch, [&](void* tag) { watch->stream->StartCall(tag); },
        [&client = client_, watch, request] {
          client.Step(
              watch, [&](void* tag) { watch->stream->Write(ToBuffer(request), tag); },
              [&client, watch] { client.Read(watch); });
        });
    return std::make_unique<Stream>(client_, watch);
  }

 private:
  Client& client_;
  grpc::GenericStub stub_;
};

std::unique_ptr<rpc::EtcdConnection> Client::Connect(const HostPort& member) {
  return std::make_unique<Connection>(*this, member);
}

}  // namespace

std::unique_ptr<rpc::EtcdClient> NewGrpcEtcdClient(const TlsFolder* tls) {
  return std::make_unique<Client>(tls);
}

}  // namespace rdmad::edge
