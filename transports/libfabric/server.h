#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "common/mutex.h"
#include "common/poller.h"
#include "transports/libfabric/addresses.h"
#include "transports/libfabric/endpoint.h"
#include "transports/transport.h"

namespace rdmad::libfabric {

// The endpoint that serves all of a port's readers. It posts no operation, so each of its errors
// concerns a single reader, such as one that went away. Such errors are only recorded, so that the
// other readers keep their connections (ALONE). Thread-safe.
class Server final : public Poller::Source, public std::enable_shared_from_this<Server> {
 public:
  Server(std::shared_ptr<Endpoint> endpoint, RemoteSlice::Place greeting);

  // The reader stays in the address vector while any of its Accepted::hold values lives. Blocks.
  absl::StatusOr<Accepted> Accept(const std::string& reader_address);

  void Describe(std::map<std::string, std::string>& usage) const;

  int fd() const override { return -1; }
  Poller::Next Step() override;

 private:
  struct Visitor {
    std::string name;
    fi_addr_t address = FI_ADDR_NOTAVAIL;
    SessionNumber session = {};
    std::weak_ptr<void> hold;
  };

  void Drive();
  std::shared_ptr<void> NewHold(const std::string& place);

  const std::shared_ptr<Endpoint> endpoint_;
  const RemoteSlice::Place greeting_;

  Mutex visitors_mutex_;  // Held while the provider changes its address vector, which is slow.

  // By Endpoint::PlaceOf.
  std::map<std::string, Visitor> visitors_ ABSL_GUARDED_BY(visitors_mutex_);

  uint32_t last_session_ ABSL_GUARDED_BY(visitors_mutex_);

  mutable Mutex mutex_;
  std::vector<std::string> leaving_ ABSL_GUARDED_BY(mutex_);
  std::string last_error_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace rdmad::libfabric
