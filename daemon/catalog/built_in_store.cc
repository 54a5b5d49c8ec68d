#include <utility>

#include "daemon/catalog/key_value_store.h"
#include "daemon/network/peer_calls.h"

namespace rdmad {
namespace {

constexpr absl::Duration kCallTimeout = absl::Seconds(5);  // Well above kWatchWait.

class BuiltInStore final : public KeyValueStore, private Activity {
 public:
  explicit BuiltInStore(const NodeContext& context)
      : Activity(context.catalog.mailbox()), context_(context), address_(context.config.join) {}

  void Open(wire::OpenSession request, Reply<wire::SessionOpened> reply) override {
    wire::Request call;
    *call.mutable_open_session() = std::move(request);
    Call(std::move(call),
         Then<wire::Response>([this, reply = std::move(reply)](auto response) mutable {
           if (!response.ok()) return reply(response.status());
           // --join turned out to name this very daemon, so the network can be left out.
           if (response->session_opened().host_incarnation() == context_.self.incarnation()) {
             address_.clear();
           }
           reply(response->session_opened());
         }));
  }

  void Write(wire::Write request, Reply<wire::Written> reply) override {
    wire::Request call;
    *call.mutable_write() = std::move(request);
    Call(std::move(call), std::move(reply).From<wire::Response>(
                              [](const wire::Response& response) { return response.written(); }));
  }

  void Watch(wire::Watch request, Reply<wire::Changes> reply) override {
    wire::Request call;
    *call.mutable_watch() = std::move(request);
    Call(std::move(call), std::move(reply).From<wire::Response>([](wire::Response response) {
      return std::move(*response.mutable_changes());
    }));
  }

 private:
  void Call(wire::Request call, Reply<wire::Response> reply) {
    CallPeer(context_, Peer{.address = address_}, std::move(call), std::move(reply), kCallTimeout);
  }

  const NodeContext& context_;
  std::string address_;
};

}  // namespace

std::unique_ptr<KeyValueStore> NewBuiltInStore(const NodeContext& context) {
  return std::make_unique<BuiltInStore>(context);
}

}  // namespace rdmad
