#include "daemon/fabric/trial.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/host_port.h"
#include "common/text.h"
#include "daemon/fabric/messages.h"
#include "transports/probe.h"

namespace rdmad::fabric {
namespace {

// A driver that hangs must not keep the node's other ports from being used (ALONE).
constexpr absl::Duration kTrialTimeout = absl::Seconds(25);

// The timeout of an RDMA test transfer. A NIC answers in microseconds, but with no answer it would
// retry for many seconds, and EFA for ever.
constexpr absl::Duration kRdmaSilence = absl::Milliseconds(2500);

}  // namespace

absl::StatusOr<Welcome> Welcome::Make(Port& port, const Slice& pattern, uint64_t signature,
                                      const std::string& reader_address) {
  RDMAD_ASSIGN_OR_RETURN(Grant grant, port.Expose(pattern));
  RDMAD_ASSIGN_OR_RETURN(Accepted accepted, port.Accept(reader_address));
  Welcome welcome = {.connection = std::move(accepted.hold), .pattern = std::move(grant.hold)};
  welcome.answer.set_holder_address(accepted.address);
  welcome.answer.set_signature(signature);
  *welcome.answer.mutable_probe() = ToWire(grant.remote);
  return welcome;
}

Trial::Spec Trial::WithPeer(const Dependencies& deps, const rpc::Peer& peer,
                            const LocalPorts& ports, const PortPair& pair,
                            std::optional<LinkId> link, absl::Duration measure_for) {
  wire::Request request;
  wire::Connect& connect = *request.mutable_connect();
  connect.set_holder_port(pair.theirs.name());
  connect.set_reader_port(pair.ours.name());
  connect.set_temporary(link ? 0 : deps.runtime.Random() | 1U);
  if (link) connect.set_link(static_cast<uint64_t>(*link));
  connect.set_measure(measure_for > absl::ZeroDuration());
  auto ask = [peers = deps.peers, peer, request](const std::string& reader_address,
                                                 Reply<wire::Connected> reply) mutable {
    request.mutable_connect()->set_reader_address(reader_address);
    peers.Call(peer, request,
               std::move(reply).From<wire::Response>(
                   [](const wire::Response& response) { return response.connected(); }));
  };
  const auto ours = std::ranges::find(ports, pair.ours.name(),
                                      [](const LocalPort& port) { return port.info.name; });
  return {.port = ours->port,
          .lanes = std::max(pair.ours.lanes(), pair.theirs.lanes()),
          .holder_node = peer.node,
          .holder_port = pair.theirs.name(),
          .holder_host = HostPort::Parse(peer.address).value_or(HostPort()).host,
          .ask_holder = std::move(ask),
          .measure_for = measure_for,
          .temporary = !link};
}

Trial::Trial(const std::shared_ptr<Mailbox>& owner, Spec spec, Reply<RailUse> done)
    : Activity(owner), spec_(std::move(spec)), done_(std::move(done)) {
  deadline_ = After(kTrialTimeout + spec_.measure_for, [this] {
    OnError(
        Diagnose(Problem::kDriverHung, DeadlineExceeded("'%s' did not end within %s", steps_.back(),
                                                        FormatSeconds(kTrialTimeout))));
  });
  steps_.emplace_back("create a connection");
  Offload(
      WorkOf(spec_.port->info()),
      [port = spec_.port, lanes = spec_.lanes] { return port->Dial(lanes); },
      IfOk<std::unique_ptr<Channel>>([this](std::unique_ptr<Channel> channel) {
        channel_ = std::move(channel);
        steps_.emplace_back("expose a pattern, and accept the connection");
        spec_.ask_holder(channel_->address(),
                         IfOk<wire::Connected>(std::bind_front(&Trial::Connect, this)));
      }));
}

void Trial::Connect(const wire::Connected& connected) {
  if (connected.has_obstacle()) {
    return OnError(WithContext(FromWire(connected.obstacle()).ToError(), "on the holder"));
  }
  pattern_ = FromWire(connected.probe());
  signature_ = connected.signature();
  holder_opening_ = connected.opening();
  steps_.emplace_back("connect");
  Offload(
      WorkOf(spec_.port->info()),
      [channel = channel_, address = connected.holder_address(), host = spec_.holder_host] {
        return channel->Connect(address, host);
      },
      Then<void>([this](const absl::Status& result) { result.ok() ? Read() : OnError(result); }));
}

void Trial::Read() {
  steps_.push_back(absl::StrCat("read ", FormatBytes(kProbeBytes), ", and compare"));
  Reply<void> probed = Then<void>(
      [this](const absl::Status& result) { result.ok() ? Conclude() : OnError(result); });
  Reply<void> begun = Then<void>([this](const absl::Status&) {
    if (spec_.port->info().rdma && !answered_) Listen(kRdmaSilence);
  });
  runtime().Offload(
      WorkOf(spec_.port->info()),
      [port = spec_.port, channel = channel_, pattern = pattern_, signature = signature_,
       probed = std::move(probed), begun = std::move(begun)]() mutable {
        Probe(*port, *channel, pattern, std::move(probed), signature);
        begun(absl::OkStatus());
      });
}

// Time in which this node was too busy to poll the port does not count towards the timeout.
void Trial::Listen(absl::Duration patience) {
  silence_ = After(patience, [this, before = spec_.port->TimeUnattended()] {
    const absl::Duration missed = spec_.port->TimeUnattended() - before;
    if (missed > absl::ZeroDuration()) return Listen(missed);
    OnError(Diagnose(
        spec_.port->info().silence,
        DeadlineExceeded("a test transfer got no answer within %s", FormatSeconds(kRdmaSilence))));
  });
}

void Trial::Conclude() {
  answered_ = true;
  silence_.Cancel();
  auto inspect = [rail = Rail{spec_.holder_port, spec_.port, channel_, {}, holder_opening_},
                  pattern = pattern_, signature = signature_, duration = spec_.measure_for,
                  temporary = spec_.temporary]() mutable -> absl::StatusOr<RailUse> {
    RailUse use;
    rail.info = rail.channel->Inspect();
    if (duration > absl::ZeroDuration()) {
      RDMAD_ASSIGN_OR_RETURN(use.bytes_per_second,
                             MeasureSpeed(*rail.port, *rail.channel, pattern, duration, signature));
    }
    if (temporary) rail.channel.reset();
    use.rail = std::make_shared<const Rail>(std::move(rail));
    return use;
  };
  Offload(WorkOf(spec_.port->info()), std::move(inspect), IfOk<RailUse>([this](RailUse use) {
            deadline_.Cancel();
            channel_.reset();
            done_(std::move(use));
          }));
}

void Trial::OnError(const absl::Status& error) {
  ForgetCallbacks();
  if (channel_ != nullptr) std::exchange(channel_, nullptr)->Abort(error);
  if (Finding::Of(error).problem != Problem::kWrongNode) return done_(error);
  done_(WithContext(error,
                    absl::StrCat("node ", Quote(spec_.holder_node), " at ", spec_.holder_host)));
}

Trials::Trials(const std::shared_ptr<Mailbox>& owner, std::vector<Trial::Spec> specs,
               size_t at_once, Reply<Outcomes> done)
    : Activity(owner), specs_(std::move(specs)), done_(std::move(done)), outcomes_(specs_.size()) {
  if (specs_.empty()) done_(Outcomes());
  while (started_.size() < std::min(at_once, specs_.size())) StartNext();
}

void Trials::StartNext() {
  const size_t index = started_.size();
  started_.push_back(
      std::make_unique<Trial>(mailbox(), std::move(specs_[index]),
                              Then<RailUse>([this, index](absl::StatusOr<RailUse> outcome) {
                                outcomes_[index] = std::move(outcome);
                                if (started_.size() < specs_.size()) StartNext();
                                if (++finished_ == specs_.size()) done_(std::move(outcomes_));
                              })));
}

}  // namespace rdmad::fabric
