#include "client/segment_mapper.h"

#include <poll.h>

#include "client/patience.h"
#include "common/clock.h"
#include "common/descriptor_message.h"
#include "common/status.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::internal {
namespace {

constexpr int kMaxSegmentsPerQuestion = 4096;

absl::StatusOr<DescriptorMessage> Receive(int socket) {
  // The deadline is checked only after a look, in case it is this process that was stopped.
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

absl::StatusOr<uint64_t> SegmentMapper::ReadGreeting() {
  RDMAD_ASSIGN_OR_RETURN(const DescriptorMessage message, Receive(socket_.get()));
  v1::Greeting greeting;
  if (!greeting.ParseFromString(message.payload)) return Internal("what answered is not rdmad");
  return greeting.session();
}

absl::StatusOr<MappingRef> SegmentMapper::Map(uint64_t segment, Access access) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = mappings_.find({segment, access}); found != mappings_.end())
    return found->second;

  RDMAD_ASSIGN_OR_RETURN(const UniqueFd file, Request(segment, access));
  RDMAD_ASSIGN_OR_RETURN(Mapping mapping, Mapping::Of(file.get(), access));
  return mappings_[{segment, access}] = std::make_shared<Mapping>(std::move(mapping));
}

absl::StatusOr<UniqueFd> SegmentMapper::Open(uint64_t segment, Access access) {
  const std::scoped_lock lock(mutex_);
  return Request(segment, access);
}

absl::StatusOr<UniqueFd> SegmentMapper::Request(uint64_t segment, Access access) {
  // A second request while one is unanswered would end the session, and with it our loans.
  if (answer_overdue_) RDMAD_RETURN_IF_ERROR(Receive(socket_.get()).status());
  answer_overdue_ = false;

  v1::MapRequest request;
  request.set_segment(segment);
  request.set_writable(access == Access::kReadWrite);
  for (const auto& [key, mapping] : mappings_) {
    if (request.mapped_size() < kMaxSegmentsPerQuestion) request.add_mapped(key.first);
  }
  RDMAD_RETURN_IF_ERROR(WithContext(SendMessage(socket_.get(), {request.SerializeAsString()}),
                                    "writing to the daemon"));
  absl::StatusOr<DescriptorMessage> answer = Receive(socket_.get());
  answer_overdue_ = absl::IsDeadlineExceeded(answer.status());
  RDMAD_RETURN_IF_ERROR(answer.status());

  v1::MapResponse response;
  if (!response.ParseFromString(answer->payload) || response.segment() != segment ||
      !answer->descriptor.valid()) {
    return Internal("the daemon did not share a segment: %s", response.error());
  }
  for (const uint64_t gone : response.gone()) {
    mappings_.erase({gone, Access::kReadOnly});
    mappings_.erase({gone, Access::kReadWrite});
  }
  return std::move(answer->descriptor);
}

bool SegmentMapper::Disconnected() const {
  pollfd state = {.fd = socket_.get(), .events = POLLRDHUP};
  return poll(&state, 1, 0) == 1;
}

}  // namespace rdmad::internal
