#include "tests/sim/sim_network.h"

#include <utility>

#include "common/status.h"
#include "daemon/api/peer_api.h"
#include "kernels/checksum.h"
#include "tests/support/daemon_names.h"

namespace rdmad::test {

struct SimNetwork::OpenCall {
  std::string caller;
  Reply<wire::Response> reply;
  std::shared_ptr<const void> connection = std::make_shared<char>();
  TimerId timeout;
};

void SimNetwork::Call(const std::string& address, wire::Request request, absl::Duration timeout,
                      Reply<wire::Response> reply) {
  ++calls_made_;
  runtime_.Trace(absl::Uint128Low64(FingerprintOf(request.SerializeAsString())));
  const auto call = std::make_shared<OpenCall>(OpenCall{request.from().node(), std::move(reply)});
  std::erase_if(calls_, [](const auto& earlier) { return earlier.expired(); });
  calls_.push_back(call);
  call->timeout = runtime_.StartTimer(runtime_.Now() + timeout, [call, address] {
    call->connection.reset();
    call->reply(DeadlineExceeded("%s did not answer", address));
  });
  Carry(call->caller, [this, call, address, request = std::move(request)]() mutable {
    Deliver(call, address, std::move(request));
  });
}

void SimNetwork::Deliver(const std::shared_ptr<OpenCall>& call, const std::string& address,
                         wire::Request request) {
  const auto found = nodes_.find(address);
  if (found == nodes_.end()) return call->reply(Unavailable("no daemon answers at %s", address));
  const std::string& callee = found->second->config.name;
  if (Loses(call->caller, callee)) return;
  auto answer = [this, call, callee, asked = tamper ? request : wire::Request()](
                    absl::StatusOr<wire::Response> response) {
    if (tamper && response.ok()) tamper(asked, *response);
    if (Loses(callee, call->caller)) return;
    Carry(call->caller, [this, call, response = std::move(response)]() mutable {
      runtime_.CancelTimer(call->timeout);
      call->reply(std::move(response));
    });
  };
  ServePeer(*found->second, std::move(request), Reply<wire::Response>(answer, call->connection));
}

void SimNetwork::Detach(const NodeHandle& node) {
  nodes_.erase(node.config.address);
  for (const std::weak_ptr<OpenCall>& entry : calls_) {
    const std::shared_ptr<OpenCall> call = entry.lock();
    if (call != nullptr && call->caller == node.config.name) call->connection.reset();
  }
}

void SimNetwork::SetIsolated(const std::string& node, bool isolated) {
  if (isolated) {
    isolated_.insert(node);
  } else {
    isolated_.erase(node);
  }
}

void SimNetwork::Heal() {
  isolated_.clear();
  parted_.clear();
  loss_per_thousand_ = 0;
  longest_delay_ = kUsualDelay;
}

void SimNetwork::Carry(const std::string& caller, Task arrive) {
  if (const auto distance = distances_.find(caller); distance != distances_.end()) {
    arrive = [this, delay = distance->second, rest = std::move(arrive)]() mutable {
      runtime_.StartTimer(runtime_.Now() + delay, std::move(rest));
    };
  }
  runtime_.Later(longest_delay_, std::move(arrive));
}

bool SimNetwork::Loses(const std::string& from, const std::string& to) {
  return AreParted(from, to) || std::cmp_less(runtime_.Random() % 1000, loss_per_thousand_);
}

}  // namespace rdmad::test
