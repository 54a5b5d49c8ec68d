#include "client/session/http2_client.h"

#include <poll.h>

#include <algorithm>
#include <utility>

#include "common/clock.h"
#include "common/thread_pool.h"

namespace rdmad::session {
namespace {

// gRPC's server pings a quiet connection, and closes it if no answer comes within 20 s.
constexpr absl::Duration kTendingInterval = absl::Seconds(2);

// A signal may end the wait early. Every caller allows for that.
void PollSocket(pollfd wanted, absl::Duration wait) {
  const timespec limit = absl::ToTimespec(wait);
  ppoll(&wanted, 1, &limit, /*sigmask=*/nullptr);
}

}  // namespace

Http2Client::Http2Client(UniqueFd socket)
    : session_(std::move(socket)),
      tender_(StartThread("rdmad-http2", [this] { TendWhileIdle(); })) {}

Http2Client::~Http2Client() {
  MutexLock lock(mutex_);
  stopping_ = true;
  lock.Unlock();
  stop_.NotifyOne();
  tender_.join();
}

void Http2Client::Begin(Http2Stream& stream) {
  const MutexLock lock(mutex_);
  session_.Begin(stream);
  AnnounceEnds();
}

bool Http2Client::Await(const Http2Stream& stream, absl::Time deadline) {
  const MutexLock lock(mutex_);
  while (!stream.ended) {
    const absl::Duration wait = std::max(deadline - MonotonicNow(), absl::ZeroDuration());
    if (!has_reader_) {
      Read(wait);
    } else if (session_.has_unsent_output()) {
      Write(wait);  // The reading thread may have begun to poll before there was output to send.
    } else {
      Sleep(stream, wait);
    }
    if (wait == absl::ZeroDuration()) break;
  }
  AppointReader();
  return stream.ended;
}

void Http2Client::Cancel(Http2Stream& stream) {
  const MutexLock lock(mutex_);
  session_.Cancel(stream);
  AnnounceEnds();
}

void Http2Client::Read(absl::Duration wait) {
  pollfd wanted = {.fd = session_.socket(), .events = POLLIN};
  if (session_.has_unsent_output()) wanted.events = POLLIN | POLLOUT;
  has_reader_ = true;
  mutex_.Unlock();
  PollSocket(wanted, wait);
  mutex_.Lock();
  has_reader_ = false;
  session_.Receive();
  AnnounceEnds();
}

void Http2Client::Write(absl::Duration wait) {
  const pollfd wanted = {.fd = session_.socket(), .events = POLLOUT};
  mutex_.Unlock();
  PollSocket(wanted, wait);
  mutex_.Lock();
  session_.Send();
  AnnounceEnds();
}

void Http2Client::Sleep(const Http2Stream& stream, absl::Duration wait) {
  Sleeper sleeper = {.stream = stream};
  sleepers_.push_back(&sleeper);
  sleeper.woken.WaitFor(mutex_, wait, [&] { return sleeper.is_woken; });
  std::erase(sleepers_, &sleeper);
}

void Http2Client::AnnounceEnds() {
  closed_ = session_.closed();
  for (Sleeper* sleeper : sleepers_) {
    if (sleeper->stream.ended) sleeper->Wake();
  }
}

// Wakes a sleeper to take over reading. If that thread leaves Await instead, it calls this in turn.
void Http2Client::AppointReader() {
  if (!has_reader_ && !sleepers_.empty()) sleepers_.front()->Wake();
}

void Http2Client::TendWhileIdle() {
  const MutexLock lock(mutex_);
  const auto is_stopping = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return stopping_; };
  while (!stop_.WaitFor(mutex_, kTendingInterval, is_stopping)) {
    if (has_reader_) continue;
    session_.Receive();
    AnnounceEnds();
  }
}

}  // namespace rdmad::session
