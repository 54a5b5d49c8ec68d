#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/fabric/dependencies.h"
#include "daemon/fabric/pairing.h"
#include "daemon/fabric/rail.h"
#include "daemon/rpc/peer_caller.h"

namespace rdmad::fabric {

inline Work WorkOf(const PortInfo& port) { return port.in_store ? Work::kStore : Work::kBlocking; }

// The holder's half of a trial.
struct Welcome {
  wire::Connected answer;
  std::shared_ptr<void> connection;  // Serves the reader until it is destroyed.
  std::shared_ptr<void> pattern;     // Needed only until the trial is over.

  // Blocks.
  static absl::StatusOr<Welcome> Make(Port& port, const Slice& pattern, uint64_t signature,
                                      const std::string& reader_address);
};

// Connects a port to a holder's, and proves the connection with a test transfer (LOUD).
class Trial final : public Activity {
 public:
  struct Spec {
    std::shared_ptr<Port> port;
    int lanes = 1;
    std::string holder_node;
    std::string holder_port;
    std::string holder_host;
    std::function<void(const std::string& reader_address, Reply<wire::Connected>)> ask_holder;
    absl::Duration measure_for;  // How long to measure the speed. Zero to skip.
    bool temporary = false;      // The rail is closed at once, and has no channel.
  };

  // A trial of `pair` with a peer. The peer keeps its end of the connection until the pair's next
  // trial, or until `link` is closed. With no link the connection is temporary.
  static Spec WithPeer(const Dependencies& deps, const rpc::Peer& peer, const LocalPorts& ports,
                       const PortPair& pair, std::optional<LinkId> link,
                       absl::Duration measure_for = absl::ZeroDuration());

  Trial(const std::shared_ptr<Mailbox>& owner, Spec spec, Reply<RailUse> done);

  // The steps that have been begun, for people.
  const std::vector<std::string>& steps() const { return steps_; }

 private:
  void Connect(const wire::Connected& connected);
  void Read();
  void Listen(absl::Duration patience);
  void Conclude();
  void OnError(const absl::Status& error) override;

  const Spec spec_;
  Reply<RailUse> done_;
  std::vector<std::string> steps_;
  std::shared_ptr<Channel> channel_;
  RemoteSlice pattern_;
  uint32_t holder_opening_ = 0;
  uint64_t signature_ = 0;
  bool answered_ = false;
  Timer deadline_;
  Timer silence_;
};

// Runs trials side by side, and gives their outcomes in order.
class Trials final : public Activity {
 public:
  using Outcomes = std::vector<absl::StatusOr<RailUse>>;

  Trials(const std::shared_ptr<Mailbox>& owner, std::vector<Trial::Spec> specs, size_t at_once,
         Reply<Outcomes> done);

 private:
  void StartNext();

  std::vector<Trial::Spec> specs_;
  Reply<Outcomes> done_;
  std::vector<std::unique_ptr<Trial>> started_;
  Outcomes outcomes_;
  size_t finished_ = 0;
};

}  // namespace rdmad::fabric
