#include "daemon/transfer/device.h"

#include <utility>

#include "common/units.h"
#include "daemon/transfer/fabric.h"
#include "transports/probe.h"

namespace rdmad {
namespace {

constexpr absl::Duration kRetryInterval = absl::Seconds(10);
constexpr absl::Duration kProofTimeout = absl::Seconds(20);

}  // namespace

// Both ends of a connection from the port to itself.
struct Device::Loopback {
  std::shared_ptr<Port> port;
  Grant probe;
  std::unique_ptr<Channel> reader;
  Accepted holder;
};

Device::Device(const NodeContext& context, const ActorRef<Device>& self,
               std::shared_ptr<Transport> transport, std::string port_name)
    : Actor(self),
      context_(context),
      transport_(std::move(transport)),
      port_name_(std::move(port_name)) {
  Prove();
}

void Device::Prove() {
  // A driver that hangs must not keep the node's other ports from being used (ALONE).
  timer_ = After(kProofTimeout, [this] {
    OnError(DeadlineExceeded("its driver did not answer within %s; check dmesg",
                             FormatSeconds(kProofTimeout)));
  });
  const auto on_failure = Callback<absl::Status>(std::bind_front(&Device::OnPortFailed, this));
  const auto open = [transport = transport_, name = port_name_,
                     on_failure]() -> absl::StatusOr<std::shared_ptr<Loopback>> {
    auto loopback = std::make_shared<Loopback>();
    RDMAD_ASSIGN_OR_RETURN(loopback->port, transport->Open(name, on_failure));
    RDMAD_ASSIGN_OR_RETURN(loopback->probe, ExposeProbe(*loopback->port));
    RDMAD_ASSIGN_OR_RETURN(loopback->reader, loopback->port->Dial());
    RDMAD_ASSIGN_OR_RETURN(loopback->holder, loopback->port->Accept(loopback->reader->address()));
    return loopback;
  };
  Offload(Work::kBlocking, open, IfOk<std::shared_ptr<Loopback>>([this](auto opened) {
            loopback_ = std::move(opened);
            Reply<void> probed = Then<void>([this](const absl::Status& verdict) {
              if (!verdict.ok()) return OnError(WithContext(verdict, "its loopback test failed"));
              Publish(verdict, std::exchange(loopback_, nullptr).get());
            });
            runtime().Offload(Work::kBlocking, [ends = loopback_,
                                                probed = std::move(probed)]() mutable {
              ConnectAndProbe(*ends->port, *ends->reader, ends->holder.address,
                              ends->port->LoopbackHost(), ends->probe.remote, std::move(probed));
            });
          }));
}

void Device::Publish(const absl::Status& verdict, const Loopback* loopback) {
  timer_.Cancel();
  proved_ = verdict.ok();
  LocalPort port = {transport_->name(), port_name_, verdict};
  if (proved_) {
    port.port = loopback->port;
    port.probe = loopback->probe;
  }
  context_.fabric.Send(&Fabric::OnPortChanged, std::move(port));
}

void Device::OnError(const absl::Status& error) {
  ForgetCallbacks();
  loopback_.reset();
  Publish(error, nullptr);
  timer_ = After(kRetryInterval, [this] { Prove(); });
}

void Device::OnPortFailed(const absl::Status& cause) {
  if (!proved_) return;  // It is from an earlier opening, or the proof under way will fail too.
  Publish(cause, nullptr);
  mailbox()->Fail(cause);
}

}  // namespace rdmad
