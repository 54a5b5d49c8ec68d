#pragma once

#include <cstdint>
#include <deque>
#include <memory>

#include "transports/libfabric/reader.h"
#include "transports/read_source.h"

namespace rdmad::libfabric {

// One channel's reads, which it cuts into requests for the port's Reader. It owns nothing of the
// provider's, and takes no step while it has no read.
class ReadQueue final : public ReadSource {
 public:
  // `unanswered` is the dial's, which `holder` answers.
  ReadQueue(std::shared_ptr<Reader> reader, HolderAddress holder, std::shared_ptr<void> unanswered,
            absl::Duration stall_timeout);
  ~ReadQueue() override;

  int fd() const override { return -1; }

 private:
  absl::StatusOr<Poller::Next> Advance() override;
  bool IsDraining() override;
  void Quiesce() override;

  absl::Status CheckPace();
  absl::Status Post();

  const std::shared_ptr<Reader> reader_;
  const HolderAddress holder_;
  std::shared_ptr<void> unanswered_;  // Until the first step.
  const absl::Duration patience_;
  Reader::Account account_;
  absl::Time waiting_since_ = absl::InfiniteFuture();

  // Requests complete in any order. This counts those of each read that has been started.
  std::deque<size_t> unfinished_;
  size_t posting_index_ = 0;
  uint64_t posting_offset_bytes_ = 0;
};

}  // namespace rdmad::libfabric
