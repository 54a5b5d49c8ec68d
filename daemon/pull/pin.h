#pragma once

#include <cstdint>
#include <set>

#include "daemon/base/session.h"
#include "daemon/pull/dependencies.h"
#include "daemon/pull/version_search.h"

namespace rdmad::pull {

// Waits for a version, and then keeps it from retiring for as long as this lives. The pin is in the
// model's record, so that no commit can come between the two.
class Pinning final : public Activity {
 public:
  // `live` lists the pins of this node, and outlives them. After `done` gets an error or a warning,
  // this is of no use. The session counts as a reader, so the loop is not over meanwhile.
  Pinning(const Dependencies& deps, std::set<uint64_t>& live, SessionId session,
          const VersionQuery& query, Reply<v1::PinResponse> done);
  ~Pinning() override;

 private:
  void Add(const FoundVersion& found);
  void OnError(const absl::Status& error) override;

  const Dependencies& deps_;
  std::set<uint64_t>& live_;
  const SessionId session_;
  const VersionQuery query_;
  const uint64_t id_;
  const absl::Time deadline_;
  Reply<v1::PinResponse> done_;
  bool added_ = false;  // Or perhaps.
  VersionSearch search_;
  Timer deadline_timer_;
};

// Removes the pins whose end never reached the record (BOUNDED): this node's that are not `live`,
// and, if this is the first member, those of nodes that have gone.
void SweepPins(const Dependencies& deps, const std::set<uint64_t>& live,
               const catalog::ModelView& view);

}  // namespace rdmad::pull
