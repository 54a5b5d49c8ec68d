#include "daemon/transfer/rail_search.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/host_port.h"
#include "common/text.h"
#include "transports/probe.h"

namespace rdmad {
namespace {

constexpr absl::Duration kFirstPause = absl::Seconds(30);
constexpr absl::Duration kLongestPause = absl::Minutes(10);

// A pair that cannot reach each other takes seconds to say so.
constexpr size_t kPairsPerTransport = 4;

}  // namespace

void Setbacks::Record(const PortPair& ports, const absl::Status& cause, absl::Time now) {
  Entry& entry = entries_[ports];
  const bool forgiven = now > entry.until + kLongestPause;
  entry.pause = forgiven ? kFirstPause : std::clamp(2 * entry.pause, kFirstPause, kLongestPause);
  entry.until = now + entry.pause;
  entry.cause = cause;
}

const absl::Status* Setbacks::Current(const PortPair& ports, absl::Time now) const {
  const auto found = entries_.find(ports);
  return found != entries_.end() && now < found->second.until ? &found->second.cause : nullptr;
}

RailSearch::RailSearch(const NodeContext& context, const std::shared_ptr<Mailbox>& link, Peer peer,
                       const LocalPorts& ports, Setbacks& setbacks, std::string better_than,
                       Reply<RailRef> done)
    : Activity(link),
      context_(context),
      peer_(std::move(peer)),
      ports_(ports),
      setbacks_(setbacks),
      better_than_(std::move(better_than)),
      done_(std::move(done)) {
  wire::Request hello;
  hello.mutable_hello();
  CallPeer(context_, peer_.address, std::move(hello),
           Then<wire::Response>([this](const absl::StatusOr<wire::Response>& response) {
             if (!response.ok()) return done_(response.status());
             ListCandidates(response->ports());
             TryNext();
           }));
}

void RailSearch::ListCandidates(const wire::Ports& theirs) {
  for (const LocalPort& port : ports_) {
    if (port.transport == better_than_) break;
    if (ladder_.empty() || ladder_.back() != port.transport) ladder_.push_back(port.transport);
  }
  std::vector<Candidate> last_resorts;
  for (const std::string& transport : ladder_) {
    size_t taken = 0;
    for (Candidate& pair : PairPorts(transport, theirs)) {
      if (const absl::Status* cause =
              setbacks_.Current({pair.local->name, pair.holder_port}, Now())) {
        Note(transport, cause->message());
        if (better_than_.empty()) last_resorts.push_back(std::move(pair));
      } else if (taken++ < kPairsPerTransport) {
        candidates_.push_back(std::move(pair));
      }
    }
  }
  // If all that is left has failed before, the humblest is the likeliest to work.
  std::ranges::reverse(last_resorts);
  last_resorts.resize(std::min(last_resorts.size(), kPairsPerTransport));
  candidates_.insert(candidates_.end(), last_resorts.begin(), last_resorts.end());
}

// Ports are paired by link layer and subnet, never by name or position.
std::vector<RailSearch::Candidate> RailSearch::PairPorts(const std::string& transport,
                                                         const wire::Ports& theirs) {
  std::vector<Candidate> near;
  std::vector<Candidate> far;
  std::string obstacle;
  for (const LocalPort& ours : ports_) {
    if (ours.transport != transport) continue;
    if (!ours.verdict.ok()) {
      if (obstacle.empty()) obstacle = absl::StrCat("on this node, ", ours.verdict.message());
      continue;
    }
    obstacle = absl::StrCat("node ", Quote(peer_.node), " leaves it out of --transports");
    for (const wire::Ports::Port& other : theirs.ports()) {
      if (other.transport() != transport) continue;
      const PortInfo& info = ours.port->info();
      if (!other.error().empty()) {
        obstacle = absl::StrCat("on node ", Quote(peer_.node), ", ", other.error());
      } else if (other.link_layer() != info.link_layer) {
        obstacle = absl::StrCat(ours.name, " is ", info.link_layer, " but the peer's ",
                                other.name(), " is ", other.link_layer());
      } else {
        (other.subnet() == info.subnet ? near : far).push_back({&ours, other.name()});
      }
    }
  }
  near.insert(near.end(), far.begin(), far.end());
  if (near.empty()) Note(transport, obstacle);
  return near;
}

void RailSearch::TryNext() {
  if (candidates_.empty()) {
    return done_(Unavailable("no transport reaches it. %s", Notes(/*down_to=*/"")));
  }
  Offload(
      Work::kBlocking, [port = candidates_.front().local->port] { return port->Dial(); },
      IfOk<std::unique_ptr<Channel>>([this](std::unique_ptr<Channel> channel) {
        channel_ = std::move(channel);
        Connect();
      }));
}

void RailSearch::Connect() {
  wire::Request request;
  wire::Connect& connect = *request.mutable_connect();
  connect.set_holder_port(candidates_.front().holder_port);
  connect.set_reader_port(candidates_.front().local->name);
  connect.set_reader_address(channel_->address());
  CallPeer(context_, peer_.address, std::move(request),
           IfOk<wire::Response>(
               [this](const wire::Response& response) { Probe(response.connected()); }));
}

void RailSearch::Probe(const wire::Connected& connected) {
  Reply<void> probed = Then<void>([this](const absl::Status& verdict) {
    if (verdict.ok()) {
      Succeed();
    } else {
      OnError(verdict);
    }
  });
  runtime().Offload(Work::kBlocking,
                    [port = candidates_.front().local->port, channel = channel_, connected,
                     host = HostPort::Parse(peer_.address).value_or(HostPort()).host,
                     probed = std::move(probed)]() mutable {
                      ConnectAndProbe(*port, *channel, connected.holder_address(), host,
                                      FromWire(connected.probe()), std::move(probed));
                    });
}

void RailSearch::Succeed() {
  const auto& [local, holder_port] = candidates_.front();
  std::string reason =
      absl::StrCat("A test transfer from ", Printable(holder_port), " of ", peer_.address,
                   " arrived intact (", local->name, ", ", channel_->Describe(), ").");
  std::string fallback_cause = Notes(local->transport);
  if (!fallback_cause.empty()) {
    absl::StrAppend(&reason, " This is not the first choice, and may be slower. ", fallback_cause);
  }
  done_(std::make_shared<const Rail>(Rail{local->transport, holder_port, local->port,
                                          std::move(channel_), std::move(reason),
                                          std::move(fallback_cause)}));
}

void RailSearch::OnError(const absl::Status& error) {
  const auto& [local, holder_port] = candidates_.front();
  const absl::Status cause = WithContext(error, absl::StrCat(local->name, " to ", holder_port));
  setbacks_.Record({local->name, holder_port}, cause, Now());
  Note(local->transport, cause.message());
  channel_.reset();
  candidates_.pop_front();
  TryNext();
}

void RailSearch::Note(const std::string& transport, absl::string_view why) {
  notes_.try_emplace(transport, Printable(why));
}

std::string RailSearch::Notes(const std::string& down_to) const {
  std::vector<std::string> sentences;
  for (const std::string& transport : ladder_) {
    if (transport == down_to) break;
    const auto note = notes_.find(transport);
    if (note != notes_.end())
      sentences.push_back(absl::StrCat("Not ", transport, ": ", note->second, "."));
  }
  return absl::StrJoin(sentences, " ");
}

}  // namespace rdmad
