#pragma once

#include <cstdint>
#include <set>

#include "daemon/base/session.h"
#include "daemon/pull/dependencies.h"
#include "daemon/pull/version_search.h"

namespace rdmad::pull {

// Waits for a version, and then keeps it from retiring until this object is destroyed. The pin is
// stored in the model's record, so it cannot race with a commit that would retire the version.
class Pinning final : public Activity {
 public:
  // `live` lists this node's pins, and must outlive them. If `done` gets an error or a warning,
  // nothing is pinned. The session counts as a reader, so the training loop is not over while the
  // pin lasts.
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
  bool added_ = false;  // The pin may be in the record.
  VersionSearch search_;
  Timer deadline_timer_;
};

// Removes pins whose release never reached the record (BOUNDED): this node's pins that are not
// `live`, and, if this node's name sorts first, the pins of nodes that have gone.
void SweepPins(const Dependencies& deps, const std::set<uint64_t>& live,
               const catalog::ModelView& view);

}  // namespace rdmad::pull
