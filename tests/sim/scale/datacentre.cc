#include "tests/sim/scale/datacentre.h"

#include <sys/resource.h>

#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/environment.h"
#include "daemon/api/peer_api.h"
#include "daemon/base/log.h"
#include "tests/support/daemon_names.h"

#include "common/check.h"
#include "tests/sim/sim_gpu.h"

namespace rdmad::test {
namespace {

// What gRPC would do with it, at both ends. The sender is charged for all of that.
template <typename Message>
Message Carry(const Message& message) {
  Message carried;
  RDMAD_CHECK(carried.ParseFromString(message.SerializeAsString()));
  return carried;
}

void Throw(const absl::Status& cause) { throw std::runtime_error(cause.ToString()); }

// Every segment of every node has one.
void AllowManyDescriptors() {
  rlimit limit = {};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

Datacentre::Datacentre(const Hardware& hardware, int nodes) : hardware_(hardware) {
  SetLogLevel(ParseLogLevel(GetVariable("RDMAD_LOG_LEVEL")).value_or(LogLevel::kOff));
  AllowManyDescriptors();
  for (int i = 0; i < nodes; ++i) {
    auto driver =
        NewSimDriver(NewSimGpus(absl::StrCat("node", i), hardware.gpus, hardware.gpu_memory_bytes));
    const NodeHandle& context = contexts_.emplace_back(
        machines_.emplace_back(timeline_, hardware_), *this,
        NodeConfig{.name = absl::StrCat("node", i),
                   .address = absl::StrCat("node", i, ":1"),
                   .join = "node0:1",
                   .host_memory_bytes = 4 * kTiB,
                   .load_gpu_driver = [driver] { return driver; },
                   .read_pci_topology = [hardware] { return DescribePcie(hardware); },
                   .keep = 1});
    by_address_[context.config.address] = &context;
    nodes_.push_back(
        std::make_unique<Node>(context, Transports{rails_.AddNode(machines_.back())}, Throw));
  }
  timeline_.RunFor(absl::Seconds(3));  // They join, and the catalog settles.
}

Datacentre::~Datacentre() {
  nodes_.clear();
  timeline_.Stop();
  for (Machine& machine : machines_) machine.Stop();
}

void Datacentre::SharePlans(int node, int twin) {
  const auto share = [&](auto actor) {
    (contexts_[node].*actor).mailbox()->Attach(*(contexts_[twin].*actor).mailbox()->actor(), Throw);
  };
  share(&NodeHandle::planner);
  share(&NodeHandle::documents);
}

Datacentre::Usage Datacentre::TakeUsage(int node) {
  Usage usage = {machines_[node].TakeUsage()};
  for (int rail = 0; rail < hardware_.rails; ++rail) {
    Rails::Nic& nic = rails_.nics[(node * hardware_.rails) + rail];
    usage.port_bytes = std::max({usage.port_bytes, nic.sent_bytes, nic.received_bytes});
    usage.sent_bytes += std::exchange(nic.sent_bytes, 0);
    usage.received_bytes += std::exchange(nic.received_bytes, 0);
  }
  return usage;
}

void Datacentre::Call(const std::string& address, wire::Request request, absl::Duration timeout,
                      Reply<wire::Response> reply) {
  const auto send = [this](Task task) {
    Threads::Charge(absl::ToInt64Nanoseconds(hardware_.call_cost));
    timeline_.At(Threads::Clock(timeline_) + absl::ToInt64Nanoseconds(hardware_.control_latency),
                 std::move(task));
  };
  auto answer = [this, send, deadline = timeline_.now() + absl::ToInt64Nanoseconds(timeout),
                 reply = std::move(reply)](absl::StatusOr<wire::Response> response) mutable {
    if (timeline_.now() > deadline) response = DeadlineExceeded("it answered too late");
    if (response.ok()) response = Carry(*response);
    send([reply = std::move(reply), response = std::move(response)]() mutable {
      reply(std::move(response));
    });
  };
  send([callee = by_address_.at(address), request = Carry(request),
        answer = std::move(answer)]() mutable {
    ServePeer(*callee, std::move(request), Reply<wire::Response>(std::move(answer)));
  });
}

}  // namespace rdmad::test
