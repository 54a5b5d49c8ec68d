#include "transports/tcp/grant_table.h"

#include "common/random.h"

namespace rdmad::tcp {

Grant GrantTable::Add(Slice slice) {
  const Key key = {SecureRandom(), SecureRandom()};
  const auto revoke = [table = shared_from_this(), key](const Slice* granted) {
    delete granted;
    const MutexLock lock(table->mutex_);
    table->slices_.erase(key);
  };
  std::shared_ptr<Slice> hold(new Slice(std::move(slice)), revoke);
  const MutexLock lock(mutex_);
  slices_[key] = hold;
  return {.remote = {key.first, key.second}, .hold = std::move(hold)};
}

std::weak_ptr<const Slice> GrantTable::Find(const RemoteSlice& remote) const {
  const MutexLock lock(mutex_);
  const auto found = slices_.find(Key{remote.address, remote.key});
  return found == slices_.end() ? std::weak_ptr<const Slice>() : found->second;
}

}  // namespace rdmad::tcp
