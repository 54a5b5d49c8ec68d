#include "transports/libfabric/sessions.h"

#include <algorithm>
#include <utility>

#include "common/status.h"
#include "transports/finding.h"

namespace rdmad::libfabric {
namespace {

// So an address has at most 64 KiB. A holder that still keeps an older session costs one trial.
constexpr size_t kMaxEnded = 16'384;

}  // namespace

std::shared_ptr<void> Sessions::Dial() {
  const MutexLock lock(mutex_);
  std::shared_ptr<void> unanswered = unanswered_.lock();
  if (unanswered == nullptr) unanswered_ = unanswered = std::make_shared<char>();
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
    const MutexLock lock(mutex_);
    std::erase_if(ended_, [&](const Ended& ended) { return ended.place == place; });
  }
  if (latest->channels++ == 0) std::erase(unused_, latest);
  return latest;
}

void Sessions::Leave(const std::shared_ptr<Session>& session) {
  if (--session->channels > 0) return;
  if (session->state == Session::State::kReady && session->failure.ok()) {
    return unused_.push_back(session);
  }
  // The provider never tries a handshake again, so the next channel needs a new session.
  {
    const MutexLock lock(mutex_);
    NoteEnded(*session);
  }
  End(*session);
}

absl::StatusOr<bool> Sessions::Enter(const std::shared_ptr<Session>& session) {
  const std::string place = endpoint_.PlaceOf(session->holder.name);
  if (const auto earlier = entered_.find(place); earlier != entered_.end()) {
    // Removing it would lose its completions, and not stop the NIC (PINNED).
    if (earlier->second->awaited > 0) return false;
    End(*std::shared_ptr(earlier->second));
  }
  RDMAD_ASSIGN_OR_RETURN(session->address, endpoint_.AddPeer(session->holder.name));
  session->state = Session::State::kEntered;
  entered_[place] = session;
  return true;
}

// A holder that has not heard of the end may answer a dial with that session, and one that has not
// forgotten an abandoned request may answer that.
void Sessions::Sweep() {
  if (unused_.empty()) return;
  std::vector<std::shared_ptr<Session>> ending;
  {
    const MutexLock lock(mutex_);
    if (!unanswered_.expired()) return;
    std::erase_if(unused_, [&](const auto& session) {
      if (session->abandoned == 0) ending.push_back(session);
      return session->abandoned == 0;
    });
    for (const std::shared_ptr<Session>& session : ending) NoteEnded(*session);
  }
  for (const std::shared_ptr<Session>& session : ending) End(*session);
}

void Sessions::EvictOne() {
  const auto oldest =
      std::ranges::find_if(unused_, [](const auto& session) { return session->abandoned > 0; });
  if (oldest == unused_.end()) return;
  const std::shared_ptr<Session> session = *oldest;
  unused_.erase(oldest);
  {
    const MutexLock lock(mutex_);
    NoteEnded(*session);
  }
  End(*session);
}

void Sessions::NoteEnded(const Session& session) {
  const auto latest = latest_.find(endpoint_.PlaceOf(session.holder.name));
  if (latest == latest_.end() || latest->second.get() != &session) return;
  if (ended_.size() == kMaxEnded) ended_.pop_front();
  ended_.push_back({latest->first, session.holder.session});
  latest_.erase(latest);
}

void Sessions::End(Session& session) {
  const Session::State before = std::exchange(session.state, Session::State::kEnded);
  if (before == Session::State::kNew || before == Session::State::kEnded) return;
  endpoint_.RemovePeer(session.address);
  if (session.abandoned > 0) on_removed_(session);
  entered_.erase(endpoint_.PlaceOf(session.holder.name));
}

}  // namespace rdmad::libfabric
