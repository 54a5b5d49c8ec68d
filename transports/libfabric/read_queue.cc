#include "transports/libfabric/read_queue.h"

#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include <algorithm>
#include <utility>

namespace rdmad::libfabric {
namespace {

// With a full queue that is 32 MiB in flight, as on verbs.
constexpr uint64_t kMaxRequestBytes = 1 * kMiB;

}  // namespace

ReadQueue::ReadQueue(std::unique_ptr<Endpoint> endpoint, fi_addr_t holder,
                     std::shared_ptr<const RegionCache> regions, absl::Duration stall_timeout)
    : ReadSource(stall_timeout),
      endpoint_(std::move(endpoint)),
      holder_(holder),
      regions_(std::move(regions)),
      request_bytes_(std::clamp<uint64_t>(endpoint_->domain().info->ep_attr->max_msg_size, 1,
                                          kMaxRequestBytes)) {
  for (Request& request : *requests_) free_requests_.push_back(&request);
}

ReadQueue::~ReadQueue() { Quiesce(); }

absl::StatusOr<Poller::Next> ReadQueue::Advance() {
  RDMAD_RETURN_IF_ERROR(Reap());
  RDMAD_RETURN_IF_ERROR(endpoint_->DrainEvents());
  RDMAD_RETURN_IF_ERROR(Post());
  for (; posting_index_ > 0 && unfinished_.front() == 0; --posting_index_) {
    unfinished_.pop_front();
    FinishOldest();
  }
  return reads().empty() ? Poller::Next::kTick : Poller::Next::kReadable;
}

// Closing an EFA endpoint waits for its requests, and holds up the whole device meanwhile.
bool ReadQueue::IsDraining() {
  Reap().IgnoreError();
  endpoint_->DrainEvents().IgnoreError();
  return free_requests_.size() + failed_requests_ < kDepth;
}

void ReadQueue::Quiesce() {
  if (endpoint_ == nullptr || endpoint_->Close()) return endpoint_.reset();
  Quarantine();
  std::ignore = endpoint_.release();
  std::ignore = requests_.release();
}

absl::Status ReadQueue::Reap() {
  std::array<fi_cq_entry, kDepth> completions = {};
  const absl::StatusOr<size_t> polled = endpoint_->Poll(completions);
  if (!polled.ok()) ++failed_requests_;
  RDMAD_ASSIGN_OR_RETURN(const size_t count, polled);
  for (const fi_cq_entry& completion : std::span(completions).first(count)) {
    auto* request = static_cast<Request*>(completion.op_context);
    --*request->unfinished;
    free_requests_.push_back(request);
  }
  if (count > 0) NoteProgress();
  return absl::OkStatus();
}

absl::Status ReadQueue::Post() {
  while (posting_index_ < reads().size()) {
    if (unfinished_.size() == posting_index_) unfinished_.push_back(0);
    const Read& read = reads()[posting_index_];
    const uint64_t offset = posting_offset_bytes_;
    uint64_t size = std::min(request_bytes_, read.target.size_bytes - offset);
    if (size == 0) {
      ++posting_index_;
      posting_offset_bytes_ = 0;
      continue;
    }
    if (free_requests_.empty()) break;
    const auto local =
        regions_->FindLocalKey(*read.target.segment, read.target.offset_bytes + offset);
    if (!local) return FailedPrecondition("a read's target is not registered");
    const RemoteSlice::Place remote = read.source.Locate(offset);
    size = std::min({size, local->size_bytes, remote.size_bytes});

    Request* request = free_requests_.back();
    const ssize_t rc = fi_read(endpoint_->get(), read.target.data() + offset, size,
                               local->descriptor, holder_, remote.address, remote.key, request);
    if (rc == -FI_EAGAIN) break;  // Its queue is full, or it is still greeting the holder.
    if (rc != 0) return endpoint_->domain().library->Error(rc, "fi_read");
    free_requests_.pop_back();
    request->unfinished = &unfinished_.back();
    ++*request->unfinished;
    posting_offset_bytes_ += size;
  }
  return absl::OkStatus();
}

}  // namespace rdmad::libfabric
