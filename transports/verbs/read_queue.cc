#include "transports/verbs/read_queue.h"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

namespace rdmad::verbs {
namespace {

// With a full queue that is 32 MiB in flight: several times what 400 Gb/s needs, yet little enough
// that a slow device still completes something well within the stall timeout.
constexpr uint64_t kMaxRequestBytes = 256 * kKiB;

absl::Status ExplainFailure(const Device& device, const ibv_wc& completion) {
  absl::Status error =
      Unavailable("an RDMA READ on %s ended with '%s' (status %d, vendor error %d)",
                  device.info.name, device.library->wc_status_str(completion.status),
                  static_cast<int>(completion.status), completion.vendor_err);
  if (completion.status == IBV_WC_RETRY_EXC_ERR) return Diagnose(Problem::kNoResponse, error);
  if (completion.status != IBV_WC_REM_ACCESS_ERR) return error;
  return WithAdvice(error, "The holder may have released that memory");
}

}  // namespace

ReadQueue::ReadQueue(std::unique_ptr<QueuePair> pair, std::shared_ptr<const RegionCache> regions,
                     absl::Duration stall_timeout)
    : ReadSource(stall_timeout),
      pair_(std::move(pair)),
      regions_(std::move(regions)),
      request_bytes_(std::clamp<uint64_t>(pair_->device().port.max_msg_sz, 1, kMaxRequestBytes)) {}

std::shared_ptr<ReadQueue> ReadQueue::Create(std::unique_ptr<QueuePair> pair,
                                             std::shared_ptr<const RegionCache> regions,
                                             absl::Duration stall_timeout) {
  auto queue = std::make_shared<ReadQueue>(std::move(pair), std::move(regions), stall_timeout);
  queue->pair_->SetReader(queue);
  return queue;
}

ReadQueue::~ReadQueue() { Quiesce(); }

absl::StatusOr<Poller::Next> ReadQueue::Advance() {
  if (reads().empty()) return Poller::Next::kTick;  // The usual case at a tick.
  // Arm before polling, so that no completion can go unnoticed.
  if (const int rc = ibv_req_notify_cq(pair_->cq(), /*solicited_only=*/0); rc != 0) {
    return ErrnoError(rc, "ibv_req_notify_cq");
  }
  RDMAD_RETURN_IF_ERROR(Reap());
  RDMAD_RETURN_IF_ERROR(Post());
  FinishCompletedReads();
  return Poller::Next::kTick;
}

void ReadQueue::Quiesce() {
  if (!pair_->Destroy()) Quarantine();
}

absl::Status ReadQueue::Reap() {
  std::array<ibv_wc, kQueueDepth> completions;
  const int count = ibv_poll_cq(pair_->cq(), pair_->depth(), completions.data());
  if (count < 0) return Unavailable("ibv_poll_cq failed with %d", count);
  for (const ibv_wc& completion : std::span(completions).first(static_cast<size_t>(count))) {
    if (completion.status != IBV_WC_SUCCESS) return ExplainFailure(pair_->device(), completion);
    completed_bytes_ += completion.wr_id;
    --requests_in_flight_;
  }
  if (count > 0) NoteProgress();
  return absl::OkStatus();
}

absl::Status ReadQueue::Post() {
  std::array<ibv_send_wr, kQueueDepth> requests;
  std::array<ibv_sge, kQueueDepth> targets;
  size_t count = 0;
  while (posting_index_ < reads().size() &&
         std::cmp_less(requests_in_flight_ + count, pair_->depth())) {
    const Read& read = reads()[posting_index_];
    const uint64_t offset = posting_offset_bytes_;
    uint64_t size = std::min(request_bytes_, read.target.size_bytes - offset);
    if (size == 0) {
      ++posting_index_;
      posting_offset_bytes_ = 0;
      continue;
    }
    const auto local =
        regions_->FindLocalKey(*read.target.segment, read.target.offset_bytes + offset);
    if (!local) return FailedPrecondition("a read's target is not registered");
    const RemoteSlice::Place remote = read.source.Locate(offset);
    size = std::min({size, local->size_bytes, remote.size_bytes});

    targets[count] = {.addr = reinterpret_cast<uintptr_t>(read.target.data() + offset),
                      .length = static_cast<uint32_t>(size),
                      .lkey = local->key};
    ibv_send_wr& request = requests[count];
    request = {.wr_id = size,
               .sg_list = &targets[count],
               .num_sge = 1,
               .opcode = IBV_WR_RDMA_READ,
               .send_flags = IBV_SEND_SIGNALED};
    request.wr.rdma = {remote.address, static_cast<uint32_t>(remote.key)};
    if (count > 0) requests[count - 1].next = &request;
    posting_offset_bytes_ += size;
    ++count;
  }
  if (count == 0) return absl::OkStatus();
  requests_in_flight_ += count;
  ibv_send_wr* rejected = nullptr;
  const int rc = ibv_post_send(pair_->qp(), requests.data(), &rejected);
  return rc == 0 ? absl::OkStatus() : ErrnoError(rc, "ibv_post_send");
}

void ReadQueue::FinishCompletedReads() {
  while (!reads().empty() && completed_bytes_ >= reads().front().target.size_bytes) {
    completed_bytes_ -= reads().front().target.size_bytes;
    if (posting_index_ > 0) {
      --posting_index_;
    } else {
      posting_offset_bytes_ = 0;
    }
    FinishOldest();
  }
}

}  // namespace rdmad::verbs
