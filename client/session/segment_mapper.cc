#include "client/session/segment_mapper.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>

#include "client/session/patience.h"
#include "common/clock.h"
#include "common/descriptor_message.h"
#include "common/page_tables.h"
#include "common/status.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::session {
namespace {

// Limits the size of a MapRequest.
constexpr int kMaxSegmentsPerQuestion = 4096;

// How often to ask which segments are gone. Their memory is not freed while this client maps it.
constexpr absl::Duration kSweepInterval = absl::Seconds(1);

// After a new segment is used, the sweeper polls for a prepared successor. The interval starts at
// kShortestSweepInterval and grows with the time waited, because a large segment takes long to
// prepare. The sweeper stops expecting a successor after kLongestExpectation.
constexpr absl::Duration kShortestSweepInterval = absl::Milliseconds(20);
constexpr absl::Duration kLongestExpectation = absl::Minutes(1);

absl::StatusOr<DescriptorMessage> Receive(int socket) {
  // Read before checking the deadline, because this process may have been stopped meanwhile.
  for (const absl::Time deadline = MonotonicNow() + kAnswerGrace;;) {
    absl::StatusOr<std::optional<DescriptorMessage>> message = ReceiveMessage(socket);
    if (!message.ok()) return WithContext(message.status(), "reading from the daemon");
    if (message->has_value()) return **std::move(message);
    const absl::Duration left = deadline - MonotonicNow();
    if (left <= absl::ZeroDuration()) return NoAnswer(kAnswerGrace);
    pollfd wait = {.fd = socket, .events = POLLIN};
    poll(&wait, 1, static_cast<int>(absl::ToInt64Milliseconds(left)) + 1);
  }
}

}  // namespace

SegmentMapper::~SegmentMapper() {
  if (!sweeper_.joinable()) return;
  shutdown(socket_.get(), SHUT_RDWR);  // Wakes the sweeper if it is waiting for an answer.
  MutexLock lock(mutex_);
  closing_ = true;
  lock.Unlock();
  wake_.NotifyOne();
  sweeper_.join();
}

absl::StatusOr<uint64_t> SegmentMapper::ReadGreeting() {
  RDMAD_ASSIGN_OR_RETURN(const DescriptorMessage message, Receive(socket_.get()));
  v1::Greeting greeting;
  if (!greeting.ParseFromString(message.payload)) return Internal("what answered is not rdmad");
  if (!greeting.refusal().empty()) return ResourceExhausted("%s", greeting.refusal());
  return greeting.session();
}

absl::StatusOr<MappingRef> SegmentMapper::Map(uint64_t segment, Access access, Gpu* gpu) {
  const MutexLock lock(mutex_);
  const Key key = {segment, access, gpu};
  if (const auto found = mappings_.find(key); found != mappings_.end()) {
    if (unused_.erase(key) > 0) OnFirstUse(*found->second);
    return found->second;
  }
  RDMAD_ASSIGN_OR_RETURN(MappingRef mapping, MapNew(key));
  OnFirstUse(*mapping);
  return mapping;
}

absl::StatusOr<MappingRef> SegmentMapper::MapNew(const Key& key) {
  const auto [segment, access, gpu] = key;
  v1::MapResponse described;
  RDMAD_ASSIGN_OR_RETURN(const UniqueFd file, Borrow(key, described));
  RDMAD_ASSIGN_OR_RETURN(MappingRef mapping,
                         MappedSegment::Make(described, file.get(), access, gpu));
  return mappings_[key] = std::move(mapping);
}

void SegmentMapper::OnFirstUse(const MappedSegment& mapping) {
  const bool may_have_successor =
      !mapping.is_on_gpu() && mapping.size_bytes() >= kLeastPreparedBytes && mappings_.size() > 1;
  if (may_have_successor) expecting_since_ = MonotonicNow();
  const bool is_first_for_gpu = mapping.is_for_gpu() && !std::exchange(uses_gpu_, true);
  if (!may_have_successor && !is_first_for_gpu) return;
  if (!sweeper_.joinable()) sweeper_ = StartThread("rdmad-sweeper", [this] { Sweep(); });
  wake_.NotifyOne();
}

absl::StatusOr<UniqueFd> SegmentMapper::Open(uint64_t segment, Access access) {
  const MutexLock lock(mutex_);
  v1::MapResponse described;
  return Borrow({segment, access, nullptr}, described);
}

// The daemon can reclaim ordinary pages by itself. GPU memory and pinned pages stay allocated until
// this client unmaps them, so poll for dropped segments even while the client is idle (BOUNDED).
void SegmentMapper::Sweep() {
  while (AwaitSweep()) {
    for (const Prepared& prepared : MapPrepared(LetGoOfDropped())) Prepare(prepared);
  }
}

v1::MapResponse SegmentMapper::LetGoOfDropped() {
  v1::MapResponse news;
  MutexLock lock(mutex_);
  if (Disconnected()) {
    for (auto& [key, mapping] : std::exchange(mappings_, {})) gone_.push_back(std::move(mapping));
  } else if (!mappings_.empty()) {
    Request({0, Access::kReadOnly, nullptr}, news).IgnoreError();
  }
  std::vector<MappingRef> gone = std::exchange(gone_, {});
  lock.Unlock();
  gone.clear();  // Unlocked, because CUDA may wait for the device here and must not block a push.
  return news;
}

// Pinning a large segment takes many seconds, so keep sweeping during it.
void SegmentMapper::Prepare(const Prepared& prepared) {
  absl::Time swept = MonotonicNow();
  prepared.mapping->PrepareLike(*prepared.predecessor, std::get<Access>(prepared.key), [&] {
    if (MonotonicNow() - swept < kSweepInterval) return !closing_;
    LetGoOfDropped();
    swept = MonotonicNow();
    const MutexLock lock(mutex_);
    return !closing_ && mappings_.contains(prepared.key);
  });
}

// Waits until the next sweep is due. Returns false if the mapper is being destroyed.
bool SegmentMapper::AwaitSweep() {
  const MutexLock lock(mutex_);
  const auto expected_for = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return MonotonicNow() - expecting_since_;
  };
  wake_.Wait(mutex_, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return closing_ || uses_gpu_ || expected_for() < kLongestExpectation;
  });
  const absl::Duration interval =
      std::clamp(expected_for() / 16, kShortestSweepInterval, kSweepInterval);
  const absl::Time since = expecting_since_;
  wake_.WaitFor(mutex_, interval, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return closing_ || expecting_since_ != since;
  });
  return !closing_;
}

std::vector<SegmentMapper::Prepared> SegmentMapper::MapPrepared(const v1::MapResponse& news) {
  const MutexLock lock(mutex_);
  std::vector<Prepared> mapped;
  for (const v1::MapResponse::Prepared& prepared : news.prepared()) {
    for (const auto& [earlier, predecessor] : std::map(mappings_)) {
      const auto [segment, access, gpu] = earlier;
      if (segment != prepared.follows()) continue;
      const Key key = {prepared.segment(), access, gpu};
      if (mappings_.contains(key)) continue;  // A caller has mapped it since.
      absl::StatusOr<MappingRef> mapping = MapNew(key);
      if (!mapping.ok()) continue;
      unused_.insert(key);
      mapped.push_back({key, *std::move(mapping), predecessor});
      // If the daemon drops the segment now, warming it up allocates its pages again. Keep
      // sweeping, so that they are released.
      expecting_since_ = MonotonicNow();
    }
  }
  return mapped;
}

absl::StatusOr<UniqueFd> SegmentMapper::Borrow(const Key& key, v1::MapResponse& response) {
  RDMAD_ASSIGN_OR_RETURN(UniqueFd file, Request(key, response));
  if (file.valid()) return file;
  return Internal("the daemon did not share a segment: %s", response.error());
}

absl::StatusOr<UniqueFd> SegmentMapper::Request(const Key& wanted, v1::MapResponse& response) {
  const auto [segment, access, gpu] = wanted;
  // Read an overdue answer first. A second outstanding request would end the session and its loans.
  if (answer_overdue_) RDMAD_RETURN_IF_ERROR(Receive(socket_.get()).status());
  answer_overdue_ = false;

  v1::MapRequest request;
  request.set_segment(segment);
  request.set_writable(access == Access::kReadWrite);
  request.set_to_pin(access == Access::kReadOnly && gpu != nullptr && !gpu->info().pins_read_only);
  for (const auto& [key, mapping] : mappings_) {
    if (request.mapped_size() < kMaxSegmentsPerQuestion) request.add_mapped(std::get<0>(key));
  }
  RDMAD_RETURN_IF_ERROR(WithContext(SendMessage(socket_.get(), {request.SerializeAsString()}),
                                    "writing to the daemon"));
  absl::StatusOr<DescriptorMessage> answer = Receive(socket_.get());
  answer_overdue_ = absl::IsDeadlineExceeded(answer.status());
  RDMAD_RETURN_IF_ERROR(answer.status());

  if (!response.ParseFromString(answer->payload) || response.segment() != segment) {
    return Internal("the daemon's answer is not about segment %d", segment);
  }
  std::erase_if(mappings_, [&](const auto& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto& [key, mapping] = entry;
    const bool is_gone = std::ranges::count(response.gone(), std::get<0>(key)) > 0;
    if (is_gone && mapping->is_for_gpu()) gone_.push_back(mapping);
    if (is_gone) unused_.erase(key);
    return is_gone;
  });
  return std::move(answer->descriptor);
}

bool SegmentMapper::Disconnected() const {
  pollfd state = {.fd = socket_.get(), .events = POLLRDHUP};
  return poll(&state, 1, 0) == 1;
}

}  // namespace rdmad::session
