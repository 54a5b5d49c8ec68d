#include "tests/transports/instant_reader.h"

#include <algorithm>
#include <cerrno>

#include "absl/strings/str_cat.h"
#include "common/check.h"
#include "common/units.h"
#include "tests/doubles/instant_verbs.h"
#include "tests/transports/heap_count.h"
#include "transports/discovery/inventory.h"
#include "transports/pin_ledger.h"
#include "transports/verbs/verbs_transport.h"

namespace rdmad::test {

InstantReader::InstantReader(Shape shape) : shape_(shape) {
  RDMAD_CHECK(sem_init(&finished_, /*pshared=*/0, /*value=*/0) == 0);
  const auto transport = NewVerbsTransport(std::make_shared<Inventory>(DeviceFilter()),
                                           std::make_shared<PinLedger>(kGiB), {});
  port_ = transport->Open(absl::StrCat(doubles::kInstantDevice, ":1"), nullptr).value();
  channel_ = port_->Dial(shape.lanes).value();
  accepted_ = port_->Accept(channel_->address()).value();
  RDMAD_CHECK(channel_->Connect(accepted_.address, port_->LoopbackHost()).ok());
  grant_ =
      port_->Expose({Segment::Create(1, shape.read_bytes).value(), 0, shape.read_bytes}).value();
  target_ = {Segment::Create(2, shape.read_bytes).value(), 0, shape.read_bytes};
  RDMAD_CHECK(port_->Register(target_).ok());
  StretchQueues();
}

InstantReader::~InstantReader() {
  channel_.reset();
  port_.reset();  // Ends its thread, which may still be inside sem_post.
  sem_destroy(&finished_);
}

InstantReader::Cost InstantReader::Read(uint64_t count) {
  const doubles::InstantTotals before = doubles::PostedToInstantDevice();
  const uint64_t allocations = CountAllocations();
  const auto window = std::min<uint64_t>(count, shape_.reads_in_flight);
  for (uint64_t started = 0; started < count; ++started) {
    if (started >= window) AwaitReads(1);
    StartRead();
  }
  AwaitReads(static_cast<int>(window));
  const doubles::InstantTotals after = doubles::PostedToInstantDevice();
  return {after.requests - before.requests, after.bytes - before.bytes,
          CountAllocations() - allocations};
}

// These reads start on the port's own thread, so none is taken before all are queued, however the
// threads are scheduled. Each lane gets a whole window.
void InstantReader::StretchQueues() {
  const int count = shape_.reads_in_flight * shape_.lanes;
  channel_->Read(grant_.remote, target_, [this, count](const absl::Status& status) {
    RDMAD_CHECK(status.ok());
    for (int i = 0; i < count; ++i) StartRead();
  });
  AwaitReads(count);
}

void InstantReader::StartRead() {
  channel_->Read(grant_.remote, target_, [this](const absl::Status& status) {
    RDMAD_CHECK(status.ok());
    sem_post(&finished_);
  });
}

void InstantReader::AwaitReads(int count) {
  for (int i = 0; i < count; ++i) {
    while (sem_wait(&finished_) != 0) RDMAD_CHECK(errno == EINTR);
  }
}

}  // namespace rdmad::test
