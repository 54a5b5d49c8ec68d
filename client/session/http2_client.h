#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "absl/time/time.h"
#include "client/session/http2_session.h"
#include "common/mutex.h"

namespace rdmad::session {

// Lets threads share an Http2Session and wait for their streams. Thread-safe.
//
// One of the waiting threads reads the socket for all of them, so a lone call needs no hand-off
// between threads. The background thread only answers pings while no call is waiting.
class Http2Client {
 public:
  explicit Http2Client(UniqueFd socket);
  ~Http2Client();

  // Starts a request. The caller must not touch `stream` until Await has returned true, or Cancel
  // has returned.
  void Begin(Http2Stream& stream);

  // Waits until `deadline`, and returns true if the stream has ended. Reads the socket once even if
  // `deadline` has passed, because this process may have been stopped while the answer arrived. A
  // thread that is between two calls to Await does not block other threads.
  bool Await(const Http2Stream& stream, absl::Time deadline);

  // Does nothing to a stream that has ended.
  void Cancel(Http2Stream& stream);

  bool closed() const { return closed_; }

 private:
  struct Sleeper {
    void Wake() {
      is_woken = true;
      woken.NotifyOne();
    }

    const Http2Stream& stream;
    bool is_woken = false;
    CondVar woken;
  };

  // The three ways for Await to wait. Each releases `mutex_` while it waits, and may return early.
  void Read(absl::Duration wait) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Write(absl::Duration wait) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Sleep(const Http2Stream& stream, absl::Duration wait) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void AnnounceEnds() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AppointReader() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void TendWhileIdle();

  Mutex mutex_;
  Http2Session session_ ABSL_GUARDED_BY(mutex_);
  bool has_reader_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<Sleeper*> sleepers_ ABSL_GUARDED_BY(mutex_);
  std::atomic<bool> closed_ = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  CondVar stop_;
  std::thread tender_;  // Last, because it uses all of the above.
};

}  // namespace rdmad::session
