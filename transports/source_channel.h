#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "common/mutex.h"
#include "transports/read_source.h"

namespace rdmad {

// A channel made of one or more lanes, such as TCP streams or queue pairs. Each read goes to the
// lane with the smallest backlog, so lanes of unequal speed all stay busy.
class SourceChannel : public Channel {
 public:
  // Schedules a Step of the source, on a thread that the port owns.
  using Wake = std::function<void(std::shared_ptr<ReadSource>)>;

  explicit SourceChannel(std::shared_ptr<const Port> port) : port_(std::move(port)) {}
  ~SourceChannel() override;

  void Read(RemoteSlice source, Slice target, ReadDone done) final;
  void Abort(const absl::Status& cause) final;

 protected:
  // After this call, only the port's thread may touch `source`.
  void AddLane(std::shared_ptr<ReadSource> source, Wake wake);

 private:
  struct Lane {
    std::shared_ptr<ReadSource> source;
    Wake wake;
  };

  const std::shared_ptr<const Port> port_;
  Mutex mutex_;
  std::vector<Lane> lanes_ ABSL_GUARDED_BY(mutex_);
  absl::Status abort_cause_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmad
