#include "transports/libfabric/sessions.h"

#include <algorithm>
#include <utility>

#include "common/status.h"
#include "transports/finding.h"

namespace rdmad::libfabric {
namespace {

// Limits an address to 64 KiB. If a holder still keeps a session that has dropped off the list, one
// connection attempt fails.
constexpr size_t kMaxEnded = 16'384;

// Sessions with no channel are ended when no dial is in progress, or when there are more than this.
constexpr size_t kMaxUnused = 64;

}  // namespace

std::shared_ptr<void> Sessions::Dial() {
  const MutexLock lock(mutex_);
  std::shared_ptr<void> unanswered = dials_.lock();
  if (unanswered == nullptr) dials_ = unanswered = std::make_shared<char>();
  return unanswered;
}

std::string Sessions::Address() const {
  ReaderAddress address = {endpoint_.name()};
  const MutexLock lock(mutex_);
  for (const Ended& ended : ended_) address.ended.push_back(ended.number);
  return address.Encode();
}

std::shared_ptr<Session> Sessions::Join(const HolderAddress& holder) {
  const std::string place = endpoint_.PlaceOf(holder.name);
  std::shared_ptr<Session>& latest = latest_[place];
  if (latest == nullptr || !latest->failure.ok() || latest->holder.name != holder.name ||
      IsLater(holder.session, latest->holder.session)) {
    if (latest != nullptr) {
      latest->failure.Update(Diagnose(
          Problem::kNoResponse, Unavailable("the holder has restarted, or forgotten this node")));
    }
    latest = std::make_shared<Session>(Session{holder});
  }
  if (latest->channels++ > 0) return latest;
  std::erase(unused_, latest);
  std::erase(ending_, latest);
  const MutexLock lock(mutex_);
  std::erase_if(ended_, [&](const Ended& ended) { return ended.place == place; });
  return latest;
}

void Sessions::Leave(const std::shared_ptr<Session>& session) {
  if (--session->channels > 0) return;
  if (session->state == Session::State::kReady && session->failure.ok()) {
    return unused_.push_back(session);
  }
  EndNow(*session);  // End it now, because the provider never retries a handshake.
}

absl::StatusOr<bool> Sessions::Enter(const std::shared_ptr<Session>& session) {
  const std::string place = endpoint_.PlaceOf(session->holder.name);
  if (const auto earlier = entered_.find(place); earlier != entered_.end()) {
    // Removing the earlier session would lose its completions without stopping the NIC (PINNED).
    if (earlier->second->awaited > 0) return false;
    End(*std::shared_ptr(earlier->second));
  }
  RDMAD_ASSIGN_OR_RETURN(session->address, endpoint_.AddPeer(session->holder.name));
  session->state = Session::State::kEntered;
  entered_[place] = session;
  return true;
}

// Two kinds of session cannot end yet. A dial that began before a session was listed as ended may
// be answered with that session, so the session waits for such dials. And a holder may still answer
// an abandoned request, so a session that has one is kept.
void Sessions::Sweep() {
  if (!earlier_dials_.expired()) return;
  for (const std::shared_ptr<Session>& session : std::exchange(ending_, {})) End(*session);
  if (unused_.empty()) return;
  const MutexLock lock(mutex_);
  // Avoid listing during a dial: of two dials to one holder, before and after the listing, the
  // later would fail the earlier.
  if (!dials_.expired() && unused_.size() <= kMaxUnused) return;
  earlier_dials_ = std::exchange(dials_, {});
  std::erase_if(unused_, [&](const auto& session) {
    if (session->abandoned == 0) ending_.push_back(session);
    return session->abandoned == 0;
  });
  for (const std::shared_ptr<Session>& session : ending_) List(*session);
}

void Sessions::EvictOne() {
  const auto oldest =
      std::ranges::find_if(unused_, [](const auto& session) { return session->abandoned > 0; });
  if (oldest == unused_.end()) return;
  const std::shared_ptr<Session> session = std::move(*oldest);
  unused_.erase(oldest);
  EndNow(*session);
}

bool Sessions::IsLatest(const Session& session) const {
  const auto latest = latest_.find(endpoint_.PlaceOf(session.holder.name));
  return latest != latest_.end() && latest->second.get() == &session;
}

void Sessions::List(const Session& session) {
  if (!IsLatest(session)) return;
  if (ended_.size() == kMaxEnded) ended_.pop_front();
  ended_.push_back({endpoint_.PlaceOf(session.holder.name), session.holder.session});
}

void Sessions::EndNow(Session& session) {
  {
    const MutexLock lock(mutex_);
    List(session);
  }
  End(session);
}

void Sessions::End(Session& session) {
  if (IsLatest(session)) latest_.erase(endpoint_.PlaceOf(session.holder.name));
  const Session::State before = std::exchange(session.state, Session::State::kEnded);
  if (before == Session::State::kNew || before == Session::State::kEnded) return;
  endpoint_.RemovePeer(session.address);
  if (session.abandoned > 0) on_removed_(session);
  entered_.erase(endpoint_.PlaceOf(session.holder.name));
}

}  // namespace rdmad::libfabric
