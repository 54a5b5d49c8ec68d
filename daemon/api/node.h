#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "daemon/api/node_handle.h"
#include "daemon/base/session.h"
#include "daemon/catalog/key_value_store.h"
#include "daemon/fabric/fabric.h"
#include "daemon/metrics/status_report.h"
#include "daemon/rpc/own_addresses.h"

namespace rdmad::api {

// The root of a daemon: starts the actors, wires them together and supervises them. It knows
// neither gRPC nor threads, so the same code runs in the simulation. Make and destroy it on the
// control thread.
class Node final : public Actor {
 public:
  // Called each time that the catalog actor starts.
  using StoreFactory =
      std::function<std::unique_ptr<catalog::KeyValueStore>(const catalog::Dependencies&)>;

  // After `on_fatal` the node must be destroyed. With no `address_finder`, its address is fixed.
  Node(const NodeHandle& node, const fabric::Transports& transports,
       std::function<void(const absl::Status&)> on_fatal,
       StoreFactory new_store = catalog::NewBuiltInStore,
       const rpc::AddressFinder& address_finder = nullptr);
  ~Node() override;

  void GetStatus(Reply<metrics::StatusReport> reply);

  // From now on the node takes no new push, pull or reader. Its status lists the transfers that are
  // left.
  void Drain();

  // Why the node cannot take another client, which makes it not ready. Empty if it can.
  void SetShortage(std::string why) { shortage_ = std::move(why); }

 private:
  template <typename A, typename... Args>
  void Start(const ActorRef<A>& address, OnFailure policy, const Args&... args);

  const NodeHandle& node_;
  Supervisor supervisor_;
  bool draining_ = false;
  std::string shortage_;
};

// Tell every actor that keeps state for clients. Thread-safe.
void OpenSession(const NodeHandle& node, const SessionInfo& session);
void CloseSession(const NodeHandle& node, SessionId session);

}  // namespace rdmad::api
