#include <utility>

#include "daemon/catalog/key_value_store.h"
#include "daemon/rpc/peer_caller.h"

namespace rdmad::catalog {
namespace {

constexpr absl::Duration kCallTimeout = absl::Seconds(5);  // Well above kWatchWait.

// A lifeline call that timed out would end the session. The timeout is therefore long enough for
// several renewals in a row to be lost.
constexpr absl::Duration kLifelineInterval = absl::Seconds(30);
constexpr absl::Duration kLifelineTimeout = absl::Minutes(5);

class BuiltInStore final : public KeyValueStore, private Activity {
 public:
  explicit BuiltInStore(const Dependencies& deps)
      : Activity(deps.catalog.mailbox()), peers_(deps.peers), address_(deps.join) {}

  void Open(wire::OpenSession request, Reply<wire::SessionOpened> reply) override {
    wire::Request call;
    *call.mutable_open_session() = std::move(request);
    Call(std::move(call),
         Then<wire::Response>([this, reply = std::move(reply)](auto response) mutable {
           if (!response.ok()) return reply(response.status());
           // --join turned out to name this very daemon, so the network can be left out.
           if (response->session_opened().host_incarnation() == peers_.self().incarnation()) {
             address_.clear();
           }
           if (!address_.empty()) RenewLifeline(response->session_opened().session());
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
    Read(std::move(call), std::move(reply));
  }

  void Follow(wire::Follow request, Reply<bool> reply) override {
    wire::Request call;
    *call.mutable_follow() = std::move(request);
    Call(std::move(call),
         std::move(reply).From<wire::Response>([](const wire::Response&) { return true; }));
  }

  void Scan(wire::Scan request, Reply<wire::Changes> reply) override {
    wire::Request call;
    *call.mutable_scan() = std::move(request);
    Read(std::move(call), std::move(reply));
  }

 private:
  // Errors are ignored: if this call fails then so does the watch, which reopens the session.
  void RenewLifeline(uint64_t session) {
    wire::Request call;
    call.mutable_lifeline()->set_session(session);
    peers_.Call(rpc::Peer{.address = address_}, std::move(call), {}, kLifelineTimeout);
    lifeline_renewal_ = After(kLifelineInterval, [this, session] { RenewLifeline(session); });
  }

  void Read(wire::Request call, Reply<wire::Changes> reply) {
    Call(std::move(call), std::move(reply).From<wire::Response>([](wire::Response response) {
      return std::move(*response.mutable_changes());
    }));
  }

  void Call(wire::Request call, Reply<wire::Response> reply) {
    peers_.Call(rpc::Peer{.address = address_}, std::move(call), std::move(reply), kCallTimeout);
  }

  const rpc::PeerCaller peers_;
  std::string address_;
  Timer lifeline_renewal_;
};

}  // namespace

std::unique_ptr<KeyValueStore> NewBuiltInStore(const Dependencies& deps) {
  return std::make_unique<BuiltInStore>(deps);
}

}  // namespace rdmad::catalog
