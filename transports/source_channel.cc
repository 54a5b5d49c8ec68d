#include "transports/source_channel.h"

#include <algorithm>
#include <utility>

namespace rdmad {

SourceChannel::~SourceChannel() { Abort(Aborted("the channel was closed")); }

void SourceChannel::Read(RemoteSlice source, Slice target, ReadDone done) {
  const MutexLock lock(mutex_);
  const Lane& lane = *std::ranges::min_element(
      lanes_, {}, [](const Lane& candidate) { return candidate.source->backlog_bytes(); });
  lane.source->Submit({std::move(source), std::move(target), std::move(done)});
  lane.wake(lane.source);
}

void SourceChannel::Abort(const absl::Status& cause) {
  const MutexLock lock(mutex_);
  abort_cause_.Update(cause);
  for (const Lane& lane : lanes_) {
    lane.source->Abort(cause);
    lane.wake(lane.source);
  }
}

void SourceChannel::AddLane(std::shared_ptr<ReadSource> source, Wake wake) {
  const MutexLock lock(mutex_);
  source->Abort(abort_cause_);
  wake(source);
  lanes_.push_back({std::move(source), std::move(wake)});
}

}  // namespace rdmad
