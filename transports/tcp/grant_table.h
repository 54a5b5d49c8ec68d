#pragma once

#include <memory>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "common/mutex.h"
#include "transports/transport.h"

namespace rdmad::tcp {

// The slices that the data port may serve, each under a key that cannot be guessed. Thread-safe.
class GrantTable : public std::enable_shared_from_this<GrantTable> {
 public:
  Grant Add(Slice slice);

  // The result expires with the grant, so a slow connection cannot keep memory pinned.
  std::weak_ptr<const Slice> Find(const RemoteSlice& remote) const;

 private:
  using Key = std::pair<uint64_t, uint64_t>;

  mutable Mutex mutex_;
  absl::flat_hash_map<Key, std::weak_ptr<const Slice>> slices_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmad::tcp
