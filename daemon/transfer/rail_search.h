#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/network/peer_calls.h"
#include "daemon/transfer/rail.h"

namespace rdmad {

// What has gone wrong between two ports, and when they may be preferred again.
class Setbacks {
 public:
  using PortPair = std::pair<std::string, std::string>;  // Ours, and the holder's.

  void Record(const PortPair& ports, const absl::Status& cause, absl::Time now);

  // The cause, if the pair is still being avoided.
  const absl::Status* Current(const PortPair& ports, absl::Time now) const;

 private:
  struct Entry {
    absl::Status cause;
    absl::Duration pause;
    absl::Time until;
  };
  std::map<PortPair, Entry> entries_;
};

// One walk down the ladder: asks the peer what it has, and tries pairs of ports, best first, until
// one carries a test transfer. It keeps the reason for each step down (LOUD).
class RailSearch final : public Activity {
 public:
  // With `better_than`, only transports above that one are tried.
  RailSearch(const NodeContext& context, const std::shared_ptr<Mailbox>& link, Peer peer,
             const LocalPorts& ports, Setbacks& setbacks, std::string better_than,
             Reply<RailRef> done);

 private:
  struct Candidate {
    const LocalPort* local;
    std::string holder_port;
  };

  void ListCandidates(const wire::Ports& theirs);
  std::vector<Candidate> PairPorts(const std::string& transport, const wire::Ports& theirs);
  void TryNext();
  void Connect();
  void Probe(const wire::Connected& connected);
  void Succeed();
  void OnError(const absl::Status& error) override;
  void Note(const std::string& transport, absl::string_view why);
  std::string Notes(const std::string& down_to) const;

  const NodeContext& context_;
  const Peer peer_;
  const LocalPorts& ports_;
  Setbacks& setbacks_;
  const std::string better_than_;
  Reply<RailRef> done_;
  std::vector<std::string> ladder_;
  std::map<std::string, std::string> notes_;  // The first obstacle of each transport.
  std::deque<Candidate> candidates_;          // The front one is being tried.
  std::shared_ptr<Channel> channel_;
};

}  // namespace rdmad
