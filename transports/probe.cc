#include "transports/probe.h"

#include <utility>

#include "common/status.h"
#include "common/units.h"

namespace rdmad {
namespace {

constexpr uint64_t kProbeBytes = 32 * kKiB;

// Never zero, so that an untouched byte shows, and with a period that no packet size shares.
std::byte PatternAt(uint64_t offset) { return static_cast<std::byte>((offset % 251) + 1); }

absl::StatusOr<Slice> NewProbeBuffer(Port& port) {
  RDMAD_ASSIGN_OR_RETURN(SegmentRef segment, Segment::Create(0, kProbeBytes));
  RDMAD_RETURN_IF_ERROR(port.Register(segment));
  return Slice{std::move(segment), 0, kProbeBytes};
}

absl::Status Compare(const Slice& received) {
  for (uint64_t i = 0; i < received.size_bytes; ++i) {
    if (received.data()[i] != PatternAt(i)) {
      return DataLoss("a test transfer arrived with wrong data at byte %d of %d", i, kProbeBytes);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Grant> ExposeProbe(Port& port) {
  RDMAD_ASSIGN_OR_RETURN(Slice pattern, NewProbeBuffer(port));
  for (uint64_t i = 0; i < pattern.size_bytes; ++i) pattern.data()[i] = PatternAt(i);
  return port.Expose(std::move(pattern));
}

void ConnectAndProbe(Port& port, Channel& channel, const std::string& holder_address,
                     const std::string& holder_host, RemoteSlice pattern, ReadDone done) {
  const absl::Status connected = channel.Connect(holder_address, holder_host);
  const absl::StatusOr<Slice> target = connected.ok() ? NewProbeBuffer(port) : connected;
  if (!target.ok()) {
    std::move(done)(target.status());
    return;
  }
  channel.Read(pattern, *target,
               [received = *target, done = std::move(done)](const absl::Status& read) mutable {
                 std::move(done)(read.ok() ? Compare(received)
                                           : WithContext(read, "a test transfer failed"));
               });
}

}  // namespace rdmad
