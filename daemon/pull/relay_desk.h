#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <vector>

#include "daemon/engine/batches.h"
#include "daemon/engine/relayed.h"
#include "daemon/pull/copy_cache.h"

namespace rdmad::pull {

// Finds pieces among this node's stagings for its peers, and waits a while for those that are on
// their way.
class RelayDesk {
 public:
  RelayDesk(std::shared_ptr<Mailbox> owner, const CopyCache& cache)
      : owner_(std::move(owner)), cache_(cache) {}

  // `supply` has been validated.
  void Serve(const wire::Supply& supply, Reply<engine::Relayed> reply);

 private:
  struct Request : Activity {
    using Activity::Activity;

    catalog::VersionId version = {};
    std::vector<Fingerprint> pieces;
    std::vector<wire::Supply::Base> bases;  // One for each, or none.
    uint64_t ticket = 0;
    wire::Offers::Wait wait = wire::Offers::NONE;
    Reply<engine::Relayed> reply;
    Timer patience;
  };
  using Requests = std::list<Request>;

  void Look(Requests::iterator request);
  Slice FindBase(const wire::Supply::Base& base, const plan::Piece& piece) const;
  void Answer(Requests::iterator request, engine::Relayed relayed);

  const std::shared_ptr<Mailbox> owner_;
  const CopyCache& cache_;
  Requests waiting_;
};

}  // namespace rdmad::pull
