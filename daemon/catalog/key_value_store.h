#pragma once

#include <memory>

#include "daemon/actor/actor.h"
#include "daemon/catalog/dependencies.h"

namespace rdmad::catalog {

// A session that is not heard from for this long ends, and its leased keys go.
inline constexpr absl::Duration kSessionLifetime = absl::Seconds(10);

// After a catalog starts, no decision is made for this long, so that daemons can reconnect and
// write back what they know.
inline constexpr absl::Duration kSettleTime = absl::Seconds(1);

// The most that a watch waits for a change.
inline constexpr absl::Duration kWatchWait = absl::Seconds(2);

// What the catalog needs of a store: leases, compare-and-swap, watches and topics. The messages in
// peer.proto state the contract.
class KeyValueStore {
 public:
  virtual ~KeyValueStore() = default;

  virtual void Open(wire::OpenSession request, Reply<wire::SessionOpened> reply) = 0;
  virtual void Write(wire::Write request, Reply<wire::Written> reply) = 0;
  virtual void Watch(wire::Watch request, Reply<wire::Changes> reply) = 0;
  virtual void Follow(wire::Follow request, Reply<bool> reply) = 0;
  virtual void Scan(wire::Scan request, Reply<wire::Changes> reply) = 0;
};

// The store in the daemon that --join names, for use by the catalog actor.
std::unique_ptr<KeyValueStore> NewBuiltInStore(const Dependencies& deps);

}  // namespace rdmad::catalog
