#include "transports/tcp/read_stream.h"

#include <sys/socket.h>

#include <utility>

#include "transports/fixed_record.h"
#include "transports/tcp/socket.h"

namespace rdmad::tcp {

ReadStream::ReadStream(std::unique_ptr<Stream> stream, absl::Duration stall_timeout)
    : ReadSource(stall_timeout), stream_(std::move(stream)) {}

absl::StatusOr<Poller::Next> ReadStream::Advance() {
  RDMAD_RETURN_IF_ERROR(SendRequests());
  RDMAD_RETURN_IF_ERROR(Receive());
  return stream_->WaitFor(unsent_.empty() ? Poller::Next::kReadable : Poller::Next::kEither);
}

void ReadStream::Quiesce() { shutdown(fd(), SHUT_RDWR); }

absl::Status ReadStream::SendRequests() {
  for (; requested_ < reads().size(); ++requested_) {
    const Read& read = reads()[requested_];
    RDMAD_RETURN_IF_ERROR(CheckOnHost(read.target));
    unsent_ += EncodeRecord(Request{.address = read.source.address,
                                    .key = read.source.key,
                                    .start_bytes = read.source.start_bytes,
                                    .size_bytes = read.target.size_bytes});
  }
  if (unsent_.empty()) return absl::OkStatus();
  RDMAD_ASSIGN_OR_RETURN(const size_t sent,
                         stream_->Send(std::as_bytes(std::span(unsent_)), /*more=*/false));
  unsent_.erase(0, sent);
  return absl::OkStatus();
}

absl::Status ReadStream::Receive() {
  if (response_received_ < sizeof(response_)) {
    RDMAD_ASSIGN_OR_RETURN(const size_t received,
                           stream_->Receive(BytesOf(response_).subspan(response_received_)));
    response_received_ += received;
    if (response_received_ < sizeof(response_)) return absl::OkStatus();
    if (response_ == Response::kRefused) {
      // The holder has only just issued the greeting's key, so a refusal means another daemon.
      if (!reads().empty() && reads().front().target.segment == nullptr) {
        return Diagnose(Problem::kWrongNode,
                        Unavailable("another daemon answers on the data port"));
      }
      return Aborted("the holder refused a read, most likely because its lease had ended");
    }
    if (response_ != Response::kGranted || reads().empty()) {
      return DataLoss("the data connection carried something other than rdmad's protocol");
    }
    NoteProgress();
  }

  const Slice& target = reads().front().target;
  if (data_received_ < target.size_bytes) {
    RDMAD_ASSIGN_OR_RETURN(const size_t received,
                           stream_->Receive(target.bytes().subspan(data_received_)));
    if (received > 0) NoteProgress();
    data_received_ += received;
    if (data_received_ < target.size_bytes) return absl::OkStatus();
  }
  response_received_ = 0;
  data_received_ = 0;
  --requested_;
  FinishOldest();
  return absl::OkStatus();
}

}  // namespace rdmad::tcp
