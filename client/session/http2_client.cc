#include "client/session/http2_client.h"

#include <poll.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "common/clock.h"
#include "common/thread_pool.h"

namespace rdmad::session {
namespace {

// gRPC's server pings a quiet connection, and closes it if no answer comes within 20 s.
constexpr std::chrono::seconds kTendingInterval(2);

// A signal ends the wait early, which every caller allows for.
void PollSocket(pollfd wanted, absl::Duration wait) {
  const timespec limit = absl::ToTimespec(wait);
  ppoll(&wanted, 1, &limit, /*sigmask=*/nullptr);
}

}  // namespace

Http2Client::Http2Client(UniqueFd socket)
    : session_(std::move(socket)),
      tender_(StartThread("rdmad-http2", [this] { TendWhileIdle(); })) {}

Http2Client::~Http2Client() {
  Lock lock(mutex_);
  stopping_ = true;
  lock.unlock();
  stop_.notify_one();
  tender_.join();
}

void Http2Client::Begin(Http2Stream& stream) {
  const std::scoped_lock lock(mutex_);
  session_.Begin(stream);
  AnnounceEnds();
}

bool Http2Client::Await(const Http2Stream& stream, absl::Time deadline) {
  Lock lock(mutex_);
  while (!stream.ended) {
    const absl::Duration wait = std::max(deadline - MonotonicNow(), absl::ZeroDuration());
    if (!has_reader_) {
      Read(lock, wait);
    } else if (session_.has_unsent_output()) {
      Write(lock, wait);  // The reader may have begun to wait before there was any.
    } else {
      Sleep(lock, stream, wait);
    }
    if (wait == absl::ZeroDuration()) break;
  }
  AppointReader();
  return stream.ended;
}

void Http2Client::Cancel(Http2Stream& stream) {
  const std::scoped_lock lock(mutex_);
  session_.Cancel(stream);
  AnnounceEnds();
}

void Http2Client::Read(Lock& lock, absl::Duration wait) {
  pollfd wanted = {.fd = session_.socket(), .events = POLLIN};
  if (session_.has_unsent_output()) wanted.events = POLLIN | POLLOUT;
  has_reader_ = true;
  lock.unlock();
  PollSocket(wanted, wait);
  lock.lock();
  has_reader_ = false;
  session_.Receive();
  AnnounceEnds();
}

void Http2Client::Write(Lock& lock, absl::Duration wait) {
  const pollfd wanted = {.fd = session_.socket(), .events = POLLOUT};
  lock.unlock();
  PollSocket(wanted, wait);
  lock.lock();
  session_.Send();
  AnnounceEnds();
}

void Http2Client::Sleep(Lock& lock, const Http2Stream& stream, absl::Duration wait) {
  Sleeper sleeper = {.stream = stream};
  sleepers_.push_back(&sleeper);
  sleeper.wake.wait_for(lock, absl::ToChronoNanoseconds(wait));
  std::erase(sleepers_, &sleeper);
}

void Http2Client::AnnounceEnds() {
  closed_ = session_.closed();
  for (Sleeper* sleeper : sleepers_) {
    if (sleeper->stream.ended) sleeper->wake.notify_one();
  }
}

// If the one that is woken leaves instead of reading, it comes here in its turn.
void Http2Client::AppointReader() {
  if (!has_reader_ && !sleepers_.empty()) sleepers_.front()->wake.notify_one();
}

void Http2Client::TendWhileIdle() {
  Lock lock(mutex_);
  while (!stop_.wait_for(lock, kTendingInterval, [this] { return stopping_; })) {
    if (has_reader_) continue;
    session_.Receive();
    AnnounceEnds();
  }
}

}  // namespace rdmad::session
