#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "daemon/catalog/key_value_store.h"
#include "daemon/fabric/fabric.h"
#include "daemon/network/own_addresses.h"
#include "daemon/node_context.h"
#include "daemon/session.h"
#include "daemon/status_report.h"

namespace rdmad {

// The root of a daemon: starts the actors, wires them together and supervises them. It knows
// neither gRPC nor threads, so the same code runs in the simulation. Make and destroy it on the
// control thread.
class Node final : public Actor {
 public:
  // Called for each life of the catalog actor.
  using StoreFactory = std::function<std::unique_ptr<KeyValueStore>(const NodeContext&)>;

  // After `on_fatal` the node must be destroyed. With no `address_finder`, its address is fixed.
  Node(const NodeContext& context, const Transports& transports,
       std::function<void(const absl::Status&)> on_fatal, StoreFactory new_store = NewBuiltInStore,
       const AddressFinder& address_finder = nullptr);
  ~Node() override;

  void GetStatus(Reply<StatusReport> reply);

  // From now on it takes no new push, pull or reader. Its status lists those that are left.
  void Drain();

  // Why it cannot take another client, which makes it not ready. Empty if it can.
  void SetShortage(std::string why) { shortage_ = std::move(why); }

 private:
  template <typename A, typename... Args>
  void Start(const ActorRef<A>& address, OnFailure policy, const Args&... args);

  const NodeContext& context_;
  Supervisor supervisor_;
  bool draining_ = false;
  std::string shortage_;
};

// Tell every actor that keeps state for clients. Thread-safe.
void OpenSession(const NodeContext& context, const SessionInfo& session);
void CloseSession(const NodeContext& context, SessionId session);

}  // namespace rdmad
