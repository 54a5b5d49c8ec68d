#pragma once

#include <cstdint>
#include <deque>
#include <memory>

#include "transports/libfabric/reader.h"
#include "transports/read_source.h"

namespace rdmad::libfabric {

// One channel's reads, which it cuts into requests for the port's Reader. It owns no libfabric
// object, and is not stepped while it has no read.
class ReadQueue final : public ReadSource {
 public:
  // `unanswered` is the token from the Reader::Dial that `holder` answers.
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
  std::shared_ptr<void> unanswered_;  // Held until the first step joins the session.
  const absl::Duration patience_;
  Reader::Account account_;
  absl::Time waiting_since_ = absl::InfiniteFuture();

  // For each started read, its number of unfinished requests. Requests complete in any order.
  std::deque<size_t> unfinished_;
  size_t posting_index_ = 0;
  uint64_t posting_offset_bytes_ = 0;
};

}  // namespace rdmad::libfabric
