#pragma once

#include <atomic>
#include <utility>

#include "common/clock.h"
#include "common/mutex.h"
#include "common/poller.h"
#include "common/status.h"
#include "common/units.h"
#include "transports/ring_queue.h"
#include "transports/transport.h"

namespace rdmad {

// The part of a channel's contract that is the same on every transport: any thread may submit
// reads, the first failure is final, a stall is a failure, and no failure is reported while the
// hardware can still write. A subclass only moves the bytes. A read allocates nothing, unless more
// reads are waiting than ever before.
class ReadSource : public Poller::Source {
 public:
  struct Read {
    RemoteSlice source;
    Slice target;
    ReadDone done;
  };

  explicit ReadSource(absl::Duration stall_timeout) : stall_timeout_(stall_timeout) {}
  ~ReadSource() override { FailAll(Aborted("the port was closed")); }

  // backlog_bytes, Submit and Abort are thread-safe. Submit and Abort take effect at the next Step.
  uint64_t backlog_bytes() const { return backlog_bytes_; }
  void Submit(Read read) {
    backlog_bytes_ += read.target.size_bytes;
    const MutexLock lock(mutex_);
    submitted_.Push(std::move(read));
  }
  void Abort(const absl::Status& cause) {
    const MutexLock lock(mutex_);
    abort_cause_.Update(cause);
  }

  Poller::Next Step() final {
    if (reads_.empty()) NoteProgress();
    TakeSubmitted();
    if (failure_.ok()) {
      const absl::StatusOr<Poller::Next> next = Advance();
      failure_ = next.ok() ? CheckForStall() : next.status();
      if (failure_.ok()) return *next;
    }
    if (!quiesced_ && !Stalled() && IsDraining()) return Poller::Next::kReadable;
    if (!std::exchange(quiesced_, true)) Quiesce();
    FailAll(failure_);
    return Poller::Next::kFinished;
  }

 protected:
  // Moves bytes without blocking, and returns what to wait for.
  virtual absl::StatusOr<Poller::Next> Advance() = 0;

  // After a failure, Quiesce is delayed while this returns true, for at most the stall timeout.
  virtual bool IsDraining() { return false; }

  // Ensures that nothing more is written to any target. A subclass whose hardware writes
  // asynchronously must also do this in its destructor.
  virtual void Quiesce() = 0;

  // Unfinished reads, oldest first.
  RingQueue<Read>& reads() { return reads_; }

  // Leaks the unfinished reads and their memory, for when the hardware cannot be stopped. Their
  // callbacks never run, because a caller would reuse its target on hearing of a failure (PINNED).
  void Quarantine() {
    std::ignore = std::make_unique<RingQueue<Read>>(std::move(reads_)).release();
  }

  void NoteProgress() { last_progress_ = MonotonicNow(); }

  void FinishOldest() {
    backlog_bytes_ -= reads_.front().target.size_bytes;
    ReadDone done = reads_.Pop().done;  // Drops the target before the callback runs.
    std::move(done)(absl::OkStatus());
  }

 private:
  void TakeSubmitted() {
    const MutexLock lock(mutex_);
    while (!submitted_.empty()) reads_.Push(submitted_.Pop());
    failure_.Update(abort_cause_);
  }

  bool Stalled() const { return MonotonicNow() - last_progress_ >= stall_timeout_; }

  absl::Status CheckForStall() const {
    if (reads_.empty() || !Stalled()) return absl::OkStatus();
    return Diagnose(Problem::kNoResponse,
                    DeadlineExceeded("no data arrived for %s", FormatSeconds(stall_timeout_)));
  }

  void FailAll(const absl::Status& cause) {
    TakeSubmitted();
    while (!reads_.empty()) reads_.Pop().done(cause);
  }

  const absl::Duration stall_timeout_;
  RingQueue<Read> reads_;
  absl::Time last_progress_;
  absl::Status failure_;
  bool quiesced_ = false;

  std::atomic<uint64_t> backlog_bytes_ = 0;
  Mutex mutex_;
  RingQueue<Read> submitted_ ABSL_GUARDED_BY(mutex_);
  absl::Status abort_cause_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmad
