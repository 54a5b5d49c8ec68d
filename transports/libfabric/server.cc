#include "transports/libfabric/server.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/random.h"
#include "common/status.h"

namespace rdmad::libfabric {

// Session numbers start at random, because a reader's address mixes the numbers of all its holders.
Server::Server(std::shared_ptr<Endpoint> endpoint, RemoteSlice::Place greeting)
    : endpoint_(std::move(endpoint)),
      greeting_(greeting),
      last_session_(static_cast<uint32_t>(SecureRandom())) {}

absl::StatusOr<Accepted> Server::Accept(const std::string& reader_address) {
  RDMAD_ASSIGN_OR_RETURN(const ReaderAddress reader,
                         ReaderAddress::Decode(reader_address, endpoint_->name().size()));
  const std::string place = endpoint_->PlaceOf(reader.name);
  const MutexLock lock(visitors_mutex_);
  std::shared_ptr<void> hold;
  if (const auto known = visitors_.find(place); known != visitors_.end()) {
    const Visitor& visitor = known->second;
    if (visitor.name == reader.name) hold = visitor.hold.lock();
    if (visitor.name != reader.name || std::ranges::count(reader.ended, visitor.session) > 0) {
      Drive();  // Finish the old session's requests, so that the new session does not answer them.
      endpoint_->RemovePeer(visitor.address);
      visitors_.erase(known);
    }
  }
  if (!visitors_.contains(place)) {
    RDMAD_ASSIGN_OR_RETURN(const fi_addr_t address, endpoint_->AddPeer(reader.name));
    visitors_[place] = {reader.name, address, SessionNumber{++last_session_}};
  }
  Visitor& visitor = visitors_.at(place);
  if (hold == nullptr) hold = NewHold(place);
  visitor.hold = hold;
  const HolderAddress answer = {endpoint_->name(), visitor.session, greeting_.address,
                                greeting_.key};
  return Accepted{answer.Encode(), std::move(hold)};
}

// Dropping the hold only queues the reader's removal, so it never waits for the provider.
std::shared_ptr<void> Server::NewHold(const std::string& place) {
  return {this, [weak = weak_from_this(), place](void*) {
            const std::shared_ptr<Server> self = weak.lock();
            if (self == nullptr) return;
            const MutexLock lock(self->mutex_);
            self->leaving_.push_back(place);
          }};
}

void Server::Describe(std::map<std::string, std::string>& usage) const {
  usage["readers"] = absl::StrCat(endpoint_->peers());
  const MutexLock lock(mutex_);
  if (!last_error_.empty()) usage["last_serving_error"] = last_error_;
}

Poller::Next Server::Step() {
  Drive();
  std::vector<std::string> leaving;
  {
    const MutexLock lock(mutex_);
    leaving.swap(leaving_);
  }
  for (const std::string& place : leaving) {
    const MutexLock lock(visitors_mutex_);
    const auto known = visitors_.find(place);
    if (known == visitors_.end() || !known->second.hold.expired()) continue;
    endpoint_->RemovePeer(known->second.address);
    visitors_.erase(known);
  }
  return Poller::Next::kTick;
}

void Server::Drive() {
  absl::Status error;
  const absl::Status polled =
      endpoint_->Poll([&](void* /*context*/, const absl::Status& result) { error.Update(result); });
  error.Update(polled);
  error.Update(endpoint_->DrainEvents());
  if (error.ok()) return;
  const MutexLock lock(mutex_);
  last_error_ = std::string(error.message());
}

}  // namespace rdmad::libfabric
