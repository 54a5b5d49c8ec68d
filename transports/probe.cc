#include "transports/probe.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <future>
#include <utility>

#include "common/clock.h"
#include "common/status.h"

namespace rdmad {
namespace {

// Keeps the link busy while each finished read is replaced.
constexpr uint64_t kSpeedReadsInFlight = 8;

// The signature's eight bytes. Shift `i % 8` is added to byte `i` of the pattern.
using Shifts = std::array<uint64_t, 8>;

Shifts ShiftsOf(uint64_t signature) {
  Shifts shifts = {};
  for (size_t i = 0; i < shifts.size(); ++i) shifts[i] = (signature >> (8 * i)) & 0xFFU;
  return shifts;
}

constexpr size_t kRampBytes = 251;  // A prime, so that no packet size shares the period.

// One period of the pattern.
using Period = std::array<std::byte, kRampBytes * Shifts().size()>;

// No byte of the pattern is zero, so a byte that a read did not write is detected.
Period PeriodOf(const Shifts& shifts) {
  Period period;
  for (size_t i = 0; i < period.size(); ++i) {
    period[i] = static_cast<std::byte>((((i % kRampBytes) + shifts[i % shifts.size()]) % 255) + 1);
  }
  return period;
}

uint64_t CountMatching(const Slice& received, const Shifts& shifts) {
  const Period period = PeriodOf(shifts);
  for (uint64_t at = 0; at < received.size_bytes; at += period.size()) {
    const auto bytes = received.bytes().subspan(at);
    if (std::memcmp(bytes.data(), period.data(), std::min(bytes.size(), period.size())) == 0)
      continue;
    return std::ranges::mismatch(bytes, period).in1 - received.bytes().begin();
  }
  return received.size_bytes;
}

bool IsSomePattern(const Slice& received) {
  Shifts shifts = {};
  for (size_t i = 0; i < shifts.size(); ++i) {
    shifts[i] = std::to_integer<uint64_t>(received.data()[i]) + 254 - i;
  }
  return CountMatching(received, shifts) == received.size_bytes;
}

absl::StatusOr<SegmentRef> NewTarget(Port& port, uint64_t size_bytes) {
  RDMAD_ASSIGN_OR_RETURN(SegmentRef segment, Segment::Create(Segment::kUnlisted, size_bytes));
  RDMAD_RETURN_IF_ERROR(port.Register(Slice::Of(segment)).status());
  return segment;
}

absl::Status Compare(const Slice& received, uint64_t signature) {
  const uint64_t matching = CountMatching(received, ShiftsOf(signature));
  if (matching == received.size_bytes) return absl::OkStatus();
  if (IsSomePattern(received)) {
    return Diagnose(Problem::kWrongNode, Unavailable("a test transfer came from another daemon"));
  }
  return Diagnose(Problem::kCorruptData,
                  DataLoss("a test transfer arrived with wrong data at byte %d of %d", matching,
                           received.size_bytes));
}

std::future<absl::Status> StartRead(Channel& channel, const RemoteSlice& source, Slice target) {
  std::promise<absl::Status> promise;
  std::future<absl::Status> result = promise.get_future();
  channel.Read(source, std::move(target),
               [promise = std::move(promise)](absl::Status read) mutable {
                 promise.set_value(std::move(read));
               });
  return result;
}

}  // namespace

absl::StatusOr<Slice> NewProbePattern(uint64_t size_bytes, uint64_t signature) {
  RDMAD_ASSIGN_OR_RETURN(SegmentRef segment, Segment::Create(Segment::kUnlisted, size_bytes));
  const Period period = PeriodOf(ShiftsOf(signature));
  for (uint64_t at = 0; at < size_bytes; at += period.size()) {
    std::memcpy(segment->data() + at, period.data(), std::min(size_bytes - at, period.size()));
  }
  return Slice{std::move(segment), 0, size_bytes};
}

void Probe(Port& port, Channel& channel, const RemoteSlice& pattern, ReadDone done,
           uint64_t signature) {
  const absl::StatusOr<SegmentRef> segment = NewTarget(port, kProbeBytes);
  if (!segment.ok()) {
    std::move(done)(segment.status());
    return;
  }
  const Slice target = {*segment, 0, kProbeBytes};
  channel.Read(pattern, target,
               [target, signature, done = std::move(done)](const absl::Status& read) mutable {
                 std::move(done)(read.ok() ? Compare(target, signature)
                                           : WithContext(read, "a test transfer failed"));
               });
}

absl::Status ReadOrGiveUp(const Port& port, Channel& channel, const RemoteSlice& source,
                          Slice target, absl::Duration patience) {
  const absl::Time deadline = MonotonicNow() + patience + kDefaultStallTimeout;
  absl::Duration unattended = port.TimeUnattended();
  std::future<absl::Status> result = StartRead(channel, source, std::move(target));
  for (absl::Duration left = patience; left > absl::ZeroDuration();) {
    if (result.wait_for(absl::ToChronoNanoseconds(left)) == std::future_status::ready) {
      return result.get();
    }
    const absl::Duration before = std::exchange(unattended, port.TimeUnattended());
    left = std::min(unattended - before, deadline - MonotonicNow());
  }
  absl::Status silence = DeadlineExceeded("it got no answer within %s", FormatSeconds(patience));
  channel.Abort(silence);
  return silence;
}

absl::StatusOr<double> MeasureSpeed(Port& port, Channel& channel, const RemoteSlice& pattern,
                                    absl::Duration duration, uint64_t signature) {
  RDMAD_ASSIGN_OR_RETURN(const SegmentRef segment,
                         NewTarget(port, kSpeedReadsInFlight * kSpeedProbeBytes));
  std::ranges::fill(Slice{segment, 0, segment->size_bytes()}.bytes(), std::byte{0});
  const auto slot = [&](uint64_t read) {
    return Slice{segment, read % kSpeedReadsInFlight * kSpeedProbeBytes, kSpeedProbeBytes};
  };

  const absl::Time start = MonotonicNow();
  std::deque<std::future<absl::Status>> in_flight;
  uint64_t reads = 0;
  while (reads < kSpeedReadsInFlight)
    in_flight.push_back(StartRead(channel, pattern, slot(reads++)));
  for (; !in_flight.empty(); in_flight.pop_front()) {
    // Wait with a limit, because a quarantined read never completes. See ReadSource::Quarantine.
    if (in_flight.front().wait_for(absl::ToChronoSeconds(6 * kDefaultStallTimeout)) !=
        std::future_status::ready) {
      return DeadlineExceeded("a test transfer never finished");
    }
    RDMAD_RETURN_IF_ERROR(in_flight.front().get());
    if (MonotonicNow() - start < duration) {
      in_flight.push_back(StartRead(channel, pattern, slot(reads++)));
    }
  }
  const absl::Duration elapsed = MonotonicNow() - start;
  for (uint64_t i = 0; i < kSpeedReadsInFlight; ++i)
    RDMAD_RETURN_IF_ERROR(Compare(slot(i), signature));
  return static_cast<double>(reads * kSpeedProbeBytes) / absl::ToDoubleSeconds(elapsed);
}

}  // namespace rdmad
