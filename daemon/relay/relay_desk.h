#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <vector>

#include "daemon/transfer/batches.h"
#include "daemon/transfer/staging_cache.h"

namespace rdmad {

// What a node can pass on of the pieces that a peer asked for.
struct Relayed {
  struct Checked {
    Slice slice;
    uint64_t checksum = 0;  // The holder's, so that no relay can bless damage (CHECKED).
    Slice base;             // This node's copy of the base that the peer named, if it has one.
  };

  ModelKey model;
  std::optional<uint64_t> version;  // These two are set if any piece was found.
  // One for each, and empty where it is declined. With none at all, the peer should ask again.
  std::vector<std::optional<Checked>> pieces;
  wire::Offers::Wait wait = wire::Offers::NONE;
};

// Finds pieces among this node's stagings for its peers, and waits a while for those that are on
// their way.
class RelayDesk {
 public:
  RelayDesk(std::shared_ptr<Mailbox> owner, const StagingCache& cache)
      : owner_(std::move(owner)), cache_(cache) {}

  // `supply` has been validated.
  void Serve(const wire::Supply& supply, Reply<Relayed> reply);

 private:
  struct Request : Activity {
    using Activity::Activity;

    VersionId version = {};
    std::vector<Fingerprint> pieces;
    std::vector<wire::Supply::Base> bases;  // One for each, or none.
    uint64_t ticket = 0;
    wire::Offers::Wait wait = wire::Offers::NONE;
    Reply<Relayed> reply;
    Timer patience;
  };
  using Requests = std::list<Request>;

  void Look(Requests::iterator request);
  Slice FindBase(const wire::Supply::Base& base, const Piece& piece) const;
  void Answer(Requests::iterator request, Relayed relayed);

  const std::shared_ptr<Mailbox> owner_;
  const StagingCache& cache_;
  Requests waiting_;
};

}  // namespace rdmad
