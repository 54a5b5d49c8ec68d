#include "daemon/fabric/reachability.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "common/host_port.h"
#include "daemon/base/log.h"
#include "daemon/catalog/catalog.h"
#include "daemon/fabric/messages.h"
#include "kernels/checksum.h"

namespace rdmad::fabric {
namespace {

// Enough to outvote one faulty witness. A fixed number keeps a check's cost independent of the
// cluster's size.
constexpr size_t kWitnesses = 3;
constexpr size_t kMaxCandidates = 24;

// How often a node whose address works asks to be called back.
constexpr absl::Duration kCalmCheckInterval = absl::Seconds(5);
// Shorter while the address is in doubt, so that the node is soon ready again.
constexpr absl::Duration kTroubledCheckInterval = absl::Seconds(2);
constexpr absl::Duration kCallBackTimeout = absl::Seconds(4);  // Well above kPingTimeout.

// Well above kSessionLifetime, so a node that is still listed after this much silence is alive.
constexpr absl::Duration kLongestSilenceOfTheDead = absl::Seconds(15);

bool IsAmong(const std::vector<std::string>& addresses, const std::string& address) {
  return std::ranges::count(addresses, address) > 0;
}

// The caller's source IP address with its claimed port, which finds a caller behind NAT. Empty if
// that is unknown or loopback.
std::string SourceAddress(const wire::Request& request, const std::string& claimed) {
  const absl::StatusOr<HostPort> parsed = HostPort::Parse(claimed);
  if (!parsed.ok() || request.source_host().empty()) return "";
  const std::string address = HostPort{request.source_host(), parsed->port}.ToString();
  return IsLoopbackAddress(address) ? "" : address;
}

}  // namespace

Reachability::Reachability(const Dependencies& deps, rpc::AddressFinder finder)
    : Actor(deps.reachability),
      deps_(deps),
      finder_(std::move(finder)),
      verdict_(deps.address.empty() ? Verdict::kUnproved : Verdict::kPending) {
  *announced_.mutable_process() = deps.self;
  announced_.set_address(deps.address);
}

void Reachability::OnMembersChanged(const catalog::MembersRef& members) {
  const catalog::MembersRef before = std::exchange(members_, members);
  if (announced_.address().empty()) return;  // The node stands alone.
  if (members->settled != before->settled || HasPeers(*members) != HasPeers(*before)) Check();
}

void Reachability::AnnounceAgain() { deps_.catalog.Send(&catalog::Catalog::SetMember, announced_); }

void Reachability::Report(Reply<metrics::StatusReport> reply) {
  metrics::StatusReport report;
  report.set_address(announced_.address());
  if (finding_) *report.mutable_address_finding() = ToApi(*finding_);
  if (verdict_ == Verdict::kPending) {
    report.set_waiting_for("checking that peers can reach this node");
  } else if (finding_ && (verdict_ == Verdict::kUnreachable || verdict_ == Verdict::kCutOff)) {
    report.set_waiting_for(FromWire(ToWire(*finding_)).ToString());
  }
  reply(std::move(report));
}

// ---- As a witness

// The actor answers pings itself, so that a daemon whose control thread hangs does not seem alive.
// NOLINTNEXTLINE(readability-convert-member-functions-to-static): It is a message.
void Reachability::Ping(Reply<wire::Response> reply) { reply(wire::Response()); }

void Reachability::CallBack(const wire::Request& request, Reply<wire::Response> reply) {
  const wire::CallBack& question = request.call_back();
  std::vector<std::string> addresses(question.addresses().begin(), question.addresses().end());
  if (addresses.empty() || addresses.size() > kMaxCandidates || IsAmong(addresses, "")) {
    return reply(
        InvalidArgument("a node may give 1 to %d addresses to be called at", kMaxCandidates));
  }
  if (request.dialled() == announced_.address()) {
    silence_.reset();
  } else if (HostPort::Parse(request.dialled()).ok() && !IsLoopbackAddress(request.dialled())) {
    dialled_ = request.dialled();
  }
  const std::string source = question.try_source() ? SourceAddress(request, addresses.front()) : "";
  if (!source.empty() && !IsAmong(addresses, source)) addresses.push_back(source);

  using Attempt = wire::CalledBack::Attempt;
  auto answer = [node = deps_.self.node()](const std::vector<Attempt>& attempts) {
    wire::Response response;
    response.mutable_called_back()->set_node(node);
    response.mutable_called_back()->mutable_attempts()->Add(attempts.begin(), attempts.end());
    return response;
  };
  std::vector<Reply<Attempt>> attempts =
      Gather(addresses.size(), std::move(reply).From<std::vector<Attempt>>(std::move(answer)));
  for (size_t i = 0; i < addresses.size(); ++i) {
    auto on_pinged = [address = addresses[i], done = std::move(attempts[i])](
                         const absl::StatusOr<wire::Response>& pinged) mutable {
      Attempt attempt;
      attempt.set_address(address);
      attempt.set_error(Printable(pinged.status().message()));
      done(std::move(attempt));
    };
    deps_.peers.Ping(rpc::Peer::Of(request.from(), addresses[i]),
                     Reply<wire::Response>(std::move(on_pinged)), /*afresh=*/true);
  }
}

// ---- Checking this node's address

// Abandons any check that is under way.
void Reachability::Check() {
  ForgetCallbacks();
  if (!members_->settled) {
    // It is unknown which nodes are alive, and a change of address may be what cut this node off.
    silence_.reset();
    if (verdict_ == Verdict::kProved) verdict_ = Verdict::kUnproved;
    return;
  }
  ChooseWitnesses();
  verdict_ == Verdict::kProved && !witnesses_.empty() ? Confirm() : Survey(&Reachability::Confirm);
}

void Reachability::Confirm() {
  if (witnesses_.empty()) return Conclude(Verdict::kUnproved);
  std::vector<rpc::Peer> ways;
  ways.reserve(witnesses_.size());
  for (const wire::Member& witness : witnesses_) ways.push_back(rpc::Peer::Of(witness));
  wire::CallBack question;
  question.add_addresses(announced_.address());
  Ask(ways, question, &Reachability::OnConfirmed);
}

void Reachability::OnConfirmed() {
  if (!testimony_.empty() && !testimony_.Complaint(announced_.address())) {
    return Conclude(Verdict::kProved);
  }
  if (testimony_.empty() && verdict_ == Verdict::kPending) verdict_ = Verdict::kUnproved;
  Survey(&Reachability::Search);
}

// Asks the witnesses to try every candidate address. With a fixed address this is just a second
// try, so that one lost message does not mark the node unreachable.
void Reachability::Search() {
  std::vector<rpc::Peer> ways;
  ways.reserve(witnesses_.size());
  for (const wire::Member& witness : witnesses_) ways.push_back(rpc::Peer::Of(witness));
  if (testimony_.empty()) {  // The witnesses' own addresses may be wrong too.
    for (const wire::Member& witness : witnesses_) {
      for (const std::string& other :
           witness.other_addresses() | std::views::take(kMaxCandidates)) {
        if (!other.empty()) ways.push_back(rpc::Peer::Of(witness.process(), other));
      }
    }
    if (HostPort::Parse(deps_.join).ok()) ways.push_back({.address = deps_.join});
  }
  wire::CallBack question;
  for (const std::string& address : ListCandidates()) question.add_addresses(address);
  question.set_try_source(finder_ != nullptr);
  Ask(ways, question, &Reachability::OnSearched);
}

void Reachability::OnSearched() {
  if (testimony_.empty()) return OnSilence();
  if (finder_) MoveTo(testimony_.Best(ListCandidates()), "peers reach it there");
  const std::string& address = announced_.address();
  Conclude(testimony_.Condemns(address) ? Verdict::kUnreachable : Verdict::kProved,
           testimony_.Complaint(address));
}

void Reachability::OnSilence() {
  passed_over_ += witnesses_.size();
  const std::vector<std::string> candidates = ListCandidates();
  announced_.mutable_other_addresses()->Assign(candidates.begin() + 1, candidates.end());
  AnnounceAgain();

  if (!silence_ || members_->Find(silence_->node) == nullptr) {
    silence_ = {witnesses_.front().process(), Now()};
  }
  if (verdict_ == Verdict::kUnreachable) return Conclude(verdict_, finding_);
  if (Now() - silence_->since < kLongestSilenceOfTheDead) return Conclude(Verdict::kUnproved);
  if (verdict_ == Verdict::kCutOff) return Conclude(verdict_, finding_);
  Conclude(Verdict::kCutOff,
           Finding{Problem::kAddressUnreachable,
                   absl::StrFormat("no peer reaches this node at %s, and it cannot reach %s",
                                   announced_.address(), last_failure_)});
}

void Reachability::Conclude(Verdict verdict, std::optional<Finding> finding) {
  if (finding && (!finding_ || verdict != verdict_)) {
    LogWarning("%s", finding->ToString());
  } else if (finding_ && !finding && verdict == Verdict::kProved) {
    LogInfo("peers reach this node at %s", announced_.address());
  }
  verdict_ = verdict;
  witnessed_ = witnessed_ || !testimony_.empty();
  finding_ = std::move(finding);
  const bool is_calm = verdict == Verdict::kProved || witnesses_.empty();
  next_check_ = After(is_calm ? kCalmCheckInterval : kTroubledCheckInterval, [this] { Check(); });
}

// Each node ranks its peers by a hash of both names. That spreads the load over the cluster, and a
// stable order keeps the number of connections down.
void Reachability::ChooseWitnesses() {
  std::vector<std::pair<absl::uint128, const wire::Member*>> ranked;
  for (const auto& [name, member] : members_->by_name) {
    if (name == deps_.self.node() || member.address().empty()) continue;
    ranked.emplace_back(FingerprintOf(deps_.self.node() + "/" + name), &member);
  }
  std::ranges::sort(ranked, {}, [](const auto& entry) { return entry.first; });
  witnesses_.clear();
  for (size_t i = 0; i < std::min(kWitnesses, ranked.size()); ++i) {
    witnesses_.push_back(*ranked[(passed_over_ + i) % ranked.size()].second);
  }
}

void Reachability::Survey(Step next) {
  if (!finder_) return (this->*next)();
  std::vector<std::string> peers;
  peers.reserve(witnesses_.size());
  for (const wire::Member& witness : witnesses_) peers.push_back(witness.address());
  Offload(
      Work::kBlocking, [finder = finder_, peers] { return finder(peers); },
      IfOk<rpc::OwnAddresses>([this, next](rpc::OwnAddresses own) {
        const std::string& address = announced_.address();
        const bool lost =
            (own_.all.empty() || IsAmong(own_.all, address)) && !IsAmong(own.all, address);
        own_ = std::move(own);
        if (lost || (!witnessed_ && !own_.routed.empty())) {
          MoveTo((own_.routed.empty() ? own_.all : own_.routed).front(),
                 lost ? "no interface has the old one" : "it reaches the cluster from there");
        }
        (this->*next)();
      }));
}

void Reachability::Ask(const std::vector<rpc::Peer>& ways, const wire::CallBack& question,
                       Step next) {
  testimony_ = {};
  last_failure_.clear();
  open_calls_ = ways.size();
  wire::Request request;
  *request.mutable_call_back() = question;
  for (const rpc::Peer& way : ways) {
    const auto on_answer = [this, way, next](const absl::StatusOr<wire::Response>& answer) {
      if (answer.ok()) {
        testimony_.Add(answer->called_back());
        silence_.reset();
        // A dead witness must not hold up a node that has just started.
        if (verdict_ == Verdict::kPending && !testimony_.Complaint(announced_.address())) {
          verdict_ = Verdict::kUnproved;
        }
      } else if (last_failure_.empty() && !way.node.empty()) {
        last_failure_ = absl::StrFormat("node %s (%s)", Quote(way.node), answer.status().message());
      }
      if (--open_calls_ == 0) (this->*next)();
    };
    deps_.peers.Call(way, request, Then<wire::Response>(on_answer), kCallBackTimeout);
  }
}

// The current address comes first.
std::vector<std::string> Reachability::ListCandidates() const {
  std::vector<std::string> candidates = {announced_.address()};
  const auto add = [&](const std::string& address, size_t limit) {
    if (candidates.size() < limit && !IsAmong(candidates, address)) candidates.push_back(address);
  };
  for (const std::string& address : own_.routed) add(address, kMaxCandidates - 1);
  for (const std::string& address : own_.all) add(address, kMaxCandidates - 1);
  if (finder_ && !dialled_.empty()) add(dialled_, kMaxCandidates);
  return candidates;
}

void Reachability::MoveTo(const std::string& address, const char* why) {
  if (address == announced_.address()) return;
  LogInfo("this node's address is now %s, not %s: %s", address, announced_.address(), why);
  announced_.set_address(address);
  AnnounceAgain();
}

bool Reachability::HasPeers(const catalog::Members& members) const {
  return members.by_name.size() > members.by_name.count(deps_.self.node());
}

}  // namespace rdmad::fabric
