#pragma once

#include <optional>
#include <string>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/catalog/view.h"
#include "daemon/fabric/testimony.h"
#include "daemon/metrics/status_report.h"
#include "daemon/rpc/own_addresses.h"
#include "daemon/rpc/peer_caller.h"
#include "daemon/wire/peer.pb.h"

namespace rdmad::catalog {
class Catalog;
}  // namespace rdmad::catalog

namespace rdmad::fabric {

// Owns the address that this node gives its peers, and keeps checking that they can reach it
// (LOUD).
//
// Every few seconds the node asks a few peers, the *witnesses*, to call it back. If one cannot,
// they try every address that the node may have, and the node takes the address that most of them
// reach. If most reach none, the node is not ready. A witness that does not answer counts for
// nothing, since it may be dead.
class Reachability final : public Actor {
 public:
  struct Dependencies {
    ActorRef<Reachability> reachability;
    ActorRef<catalog::Catalog> catalog;

    wire::Process self;
    rpc::PeerCaller peers;

    std::string address;  // The first address that peers are given. Empty if the node has no peers.
    std::string join;     // The catalog's address, or etcd's URL. Empty to host it here.
  };

  // `finder` is null if the settings fix the address.
  Reachability(const Dependencies& deps, rpc::AddressFinder finder);

  void OnMembersChanged(const catalog::MembersRef& members);
  void AnnounceAgain();
  void Report(Reply<metrics::StatusReport> reply);

  // For peers.
  void Ping(Reply<wire::Response> reply);
  void CallBack(const wire::Request& request, Reply<wire::Response> reply);

 private:
  enum class Verdict : uint8_t {
    kPending,      // The first check is under way. Not ready.
    kUnproved,     // No peer could be asked, so the address is a guess.
    kProved,       // At least half of the witnesses reached the address.
    kUnreachable,  // Most witnesses did not reach it. Not ready.
    kCutOff,       // Peers are alive, but no call passes in either direction. Not ready.
  };
  using Step = void (Reachability::*)();

  // A listed node that has not answered since `since`. No other node has answered since then
  // either.
  struct Silence {
    wire::Process node;
    absl::Time since;
  };

  // The steps of a check, in order.
  void Check();
  void Confirm();
  void OnConfirmed();
  void Search();
  void OnSearched();
  void OnSilence();
  void Conclude(Verdict verdict, std::optional<Finding> finding = std::nullopt);

  void ChooseWitnesses();
  void Survey(Step next);
  void Ask(const std::vector<rpc::Peer>& ways, const wire::CallBack& question, Step next);
  std::vector<std::string> ListCandidates() const;
  void MoveTo(const std::string& address, const char* why);
  bool HasPeers(const catalog::Members& members) const;

  const Dependencies deps_;
  const rpc::AddressFinder finder_;
  catalog::MembersRef members_ = std::make_shared<catalog::Members>();

  wire::Member announced_;  // Holds the address.
  Verdict verdict_;
  bool witnessed_ = false;  // Once a witness has answered, guesses do not replace the address.
  std::optional<Finding> finding_;
  rpc::OwnAddresses own_;
  std::string dialled_;  // Another address at which a peer has reached this node.
  std::optional<Silence> silence_;

  size_t passed_over_ = 0;  // How many peers were tried as witnesses before these.
  std::vector<wire::Member> witnesses_;
  Testimony testimony_;
  size_t open_calls_ = 0;
  std::string last_failure_;  // Of a call to a witness.
  Timer next_check_;
};

}  // namespace rdmad::fabric
