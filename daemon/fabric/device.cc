#include "daemon/fabric/device.h"

#include <utility>

#include "daemon/fabric/fabric.h"
#include "transports/probe.h"

namespace rdmad::fabric {
namespace {

// How often a port that is down or has failed is reopened and tested, so that it comes back by
// itself once it is fixed.
constexpr absl::Duration kReopenInterval = absl::Seconds(10);
// Rare, because each try at a hung driver may tie up a worker for good.
constexpr absl::Duration kHungRetryInterval = absl::Hours(1);

// Most links that go down are back within seconds, so such a port is retried every
// kFlapRetryInterval for the first kLongestFlap.
constexpr absl::Duration kFlapRetryInterval = absl::Seconds(1);
constexpr absl::Duration kLongestFlap = absl::Seconds(20);

// A driver that hangs must not keep the node's other ports from being used (ALONE).
constexpr absl::Duration kOpenTimeout = absl::Seconds(20);

// Wraps the port so that a worker closes it. Closing can block on the device, and the last
// reference is often an actor's (ALONE).
std::shared_ptr<Port> ClosedOnWorker(std::shared_ptr<Port> port, const ActorRef<Fabric>& fabric) {
  Port* const same = port.get();
  return {same, [port = std::move(port), fabric](Port*) mutable {
            fabric.Send(&Fabric::ClosePort, std::move(port));
          }};
}

}  // namespace

Device::Device(const Dependencies& deps, const ActorRef<Device>& self,
               std::shared_ptr<Transport> transport, PortInfo discovered)
    : Actor(self),
      deps_(deps),
      transport_(std::move(transport)),
      discovered_(std::move(discovered)) {
  Open();
}

void Device::Open() {
  state_ = {.transport = transport_->name(), .info = discovered_, .tried = {"open the port"}};
  timer_ = After(kOpenTimeout, [this] {
    // Do not retry while the call hangs, since each try would tie up another worker.
    Publish(Diagnose(Problem::kDriverHung, DeadlineExceeded("its driver did not answer within %s",
                                                            FormatSeconds(kOpenTimeout))));
  });
  const auto on_failure = Callback<absl::Status>(std::bind_front(&Device::OnPortFailed, this));
  const auto open = [transport = transport_, opened = state_, signature = deps_.self.incarnation(),
                     on_failure]() mutable -> absl::StatusOr<LocalPort> {
    RDMAD_ASSIGN_OR_RETURN(opened.port, transport->Open(opened.info.name, on_failure));
    RDMAD_ASSIGN_OR_RETURN(opened.pattern, NewProbePattern(kProbeBytes, signature));
    opened.info = opened.port->info();
    return std::move(opened);
  };
  Offload(WorkOf(discovered_), open, IfOk<LocalPort>([this](LocalPort opened) {
            timer_.Cancel();
            state_ = std::move(opened);
            state_.port = ClosedOnWorker(std::move(state_.port), deps_.fabric);
            TestLoopback();
          }));
}

void Device::TestLoopback() {
  const auto ask_holder = [this](const std::string& address, Reply<wire::Connected> reply) {
    Offload(
        WorkOf(discovered_),
        [port = state_.port, pattern = state_.pattern, signature = deps_.self.incarnation(),
         address] { return Welcome::Make(*port, pattern, signature, address); },
        Then<Welcome>([this, reply = std::move(reply)](absl::StatusOr<Welcome> made) mutable {
          if (!made.ok()) return reply(made.status());
          holder_ = *std::move(made);
          reply(holder_.answer);
        }));
  };
  trial_ = std::make_unique<Trial>(
      mailbox(),
      Trial::Spec{.port = state_.port,
                  .holder_node = deps_.self.node(),
                  .holder_host = state_.port->LoopbackHost(),
                  .ask_holder = ask_holder},
      Then<RailUse>([this](const absl::StatusOr<RailUse>& proof) {
        for (const std::string& step : trial_->steps()) state_.tried.push_back("loopback: " + step);
        if (proof.ok()) {
          const std::vector<Finding>& seen = proof->rail->info.findings;
          state_.info.findings.insert(state_.info.findings.end(), seen.begin(), seen.end());
        }
        OnTested(WithContext(proof.status(), "its loopback test failed"));
      }));
}

void Device::OnTested(const absl::Status& result) {
  trial_.reset();
  holder_ = {};
  if (result.ok()) return Publish(result);

  // In a loopback test, a timeout says nothing about the fabric or the peers.
  Finding finding = Finding::Of(result);
  const bool vague = finding.problem == Problem::kUnexpected ||
                     finding.problem == Problem::kNoResponse ||
                     finding.problem == state_.info.silence;
  if (vague) {
    finding.problem =
        state_.info.may_fail_self_test ? Problem::kUnproved : Problem::kSelfTestFailed;
  }
  state_.info.may_fail_self_test ? Publish(finding.ToError()) : OnError(finding.ToError());
}

void Device::OnError(const absl::Status& error) {
  ForgetCallbacks();
  state_.port.reset();
  state_.pattern = {};
  Publish(error);
  timer_ = After(PauseAfter(Finding::Of(error).problem), [this] { Open(); });
}

absl::Duration Device::PauseAfter(Problem problem) const {
  if (problem == Problem::kDriverHung) return kHungRetryInterval;
  const bool flapping = AwaitsLink(problem) && Now() - started_ < kLongestFlap;
  return flapping ? kFlapRetryInterval : kReopenInterval;
}

void Device::OnPortFailed(const absl::Status& cause) {
  state_.port.reset();
  state_.pattern = {};
  Publish(cause);
  mailbox()->Fail(cause);
}

void Device::Publish(const absl::Status& verdict) {
  state_.verdict = verdict;
  deps_.fabric.Send(&Fabric::OnPortChanged, state_);
}

}  // namespace rdmad::fabric
