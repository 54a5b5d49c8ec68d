#include "transports/libfabric/read_queue.h"

#include <utility>

namespace rdmad::libfabric {
namespace {

// How many stall timeouts the NIC gets to end a request to a silent peer. It is generous because
// AWS does not document how long EFA takes, and giving up closes the port for every other peer.
constexpr int kStallsUntilGivingUp = 6;

}  // namespace

// The base class would stop draining at a stall, so it gets no timeout, and CheckPace detects
// stalls.
ReadQueue::ReadQueue(std::shared_ptr<Reader> reader, HolderAddress holder,
                     std::shared_ptr<void> unanswered, absl::Duration stall_timeout)
    : ReadSource(absl::InfiniteDuration()),
      reader_(std::move(reader)),
      holder_(std::move(holder)),
      unanswered_(std::move(unanswered)),
      patience_(stall_timeout) {}

// The NIC can still be writing here only if the whole port is closing.
ReadQueue::~ReadQueue() {
  if (!reader_->IsWriting(account_) || reader_->Close()) return;
  Quarantine();
  std::ignore = std::make_unique<std::shared_ptr<Reader>>(reader_).release();
}

absl::StatusOr<Poller::Next> ReadQueue::Advance() {
  if (account_.session == nullptr) reader_->Open(account_, holder_);
  unanswered_.reset();
  RDMAD_RETURN_IF_ERROR(account_.failure);
  RDMAD_RETURN_IF_ERROR(CheckPace());
  RDMAD_RETURN_IF_ERROR(Post());
  for (; posting_index_ > 0 && unfinished_.front() == 0; --posting_index_) {
    unfinished_.pop_front();
    FinishOldest();
  }
  if (!reads().empty()) return Poller::Next::kReadable;
  waiting_since_ = absl::InfiniteFuture();
  return Poller::Next::kTick;
}

// Fails after `patience_` without progress. A process that was stopped for that long fails too,
// even if data arrived meanwhile, because its grants may have expired.
absl::Status ReadQueue::CheckPace() {
  const absl::Time now = MonotonicNow();
  if (now - waiting_since_ >= patience_) {
    const bool greeted = account_.session->state == Session::State::kReady;
    return Diagnose(greeted ? Problem::kNoResponse : reader_->silence(),
                    DeadlineExceeded("no data arrived for %s", FormatSeconds(patience_)));
  }
  if (std::exchange(account_.progressed, false) || waiting_since_ > now) waiting_since_ = now;
  return absl::OkStatus();
}

absl::Status ReadQueue::Post() {
  while (posting_index_ < reads().size()) {
    if (unfinished_.size() == posting_index_) unfinished_.push_back(0);
    const Read& read = reads()[posting_index_];
    if (posting_offset_bytes_ == read.target.size_bytes) {
      ++posting_index_;
      posting_offset_bytes_ = 0;
      continue;
    }
    RDMAD_ASSIGN_OR_RETURN(
        const uint64_t posted_bytes,
        reader_->Post(account_, read.target, posting_offset_bytes_,
                      read.source.Locate(posting_offset_bytes_), unfinished_.back()));
    if (posted_bytes == 0) break;
    posting_offset_bytes_ += posted_bytes;
  }
  return absl::OkStatus();
}

bool ReadQueue::IsDraining() {
  if (!reader_->IsWriting(account_)) return false;
  const absl::Time now = MonotonicNow();
  if (std::exchange(account_.progressed, false)) waiting_since_ = now;
  if (const absl::Duration limit = kStallsUntilGivingUp * patience_; now - waiting_since_ > limit) {
    reader_->GiveUp(
        DeadlineExceeded("the device has not ended a read in %s", FormatSeconds(limit)));
  }
  return true;
}

void ReadQueue::Quiesce() {
  unanswered_.reset();
  if (account_.session != nullptr) reader_->Shut(account_);
}

}  // namespace rdmad::libfabric
