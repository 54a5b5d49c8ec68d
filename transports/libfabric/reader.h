#pragma once

#include <array>
#include <future>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "common/poller.h"
#include "transports/libfabric/sessions.h"
#include "transports/region_cache.h"

namespace rdmad::libfabric {

// The endpoint through which all of a port's channels read.
//
// Nothing short of closing an endpoint stops a request (PINNED). A native one always ends, since
// the NIC gives up on a silent peer, so its channel waits for it. One that a software provider
// emulates ends only if the holder answers, which may be late or never. So it lands in a slot of
// this class's own, and is copied from there only if its channel still waits.
//
// The methods before Open are thread-safe. The rest are for the progress thread.
class Reader final : public Poller::Source {
 public:
  static constexpr Endpoint::Depths kDepths = {.send = 256, .receive = 256};

  // One channel's requests.
  struct Account {
    std::shared_ptr<Session> session;
    size_t awaited = 0;
    bool progressed = false;
    absl::Status failure;
  };

  // `scratch` is a registered byte that greetings may write at any time.
  Reader(std::unique_ptr<Endpoint> endpoint, std::shared_ptr<RegionCache> regions, Slice scratch,
         Transport::PortFailed on_failure);
  ~Reader() override { Close(); }

  std::shared_ptr<void> Dial() { return sessions_.Dial(); }
  std::string Address() const { return sessions_.Address(); }

  // Makes what reads from that holder will need. Blocks.
  absl::StatusOr<HolderAddress> Prepare(const std::string& holder_address);

  void Describe(std::map<std::string, std::string>& usage) const;

  Problem silence() const { return endpoint_->domain().silence(); }

  void Open(Account& account, const HolderAddress& holder);

  // Asks for the first bytes of `target`, and returns how many: none if it must wait. Until they
  // are there, `unfinished` is one higher.
  absl::StatusOr<uint64_t> Post(Account& account, const Slice& target, uint64_t offset_bytes,
                                const RemoteSlice::Place& source, size_t& unfinished);

  // Whether the NIC may yet write to one of its targets.
  bool IsWriting(const Account& account) const;

  // The account is not touched afterwards. It must not be writing.
  void Shut(Account& account);

  // For when the NIC never ends a request. Fails the port, and closes the endpoint elsewhere.
  void GiveUp(const absl::Status& cause);

  // Returns whether nothing can write any more. Blocks.
  bool Close();

  int fd() const override { return -1; }
  Poller::Next Step() override;

 private:
  enum class Kind : uint8_t { kFree, kGreeting, kNative, kEmulated };

  struct Request {
    Kind kind = Kind::kFree;
    Session* session = nullptr;  // Null once that has ended.
    Account* account = nullptr;  // Null if it is abandoned, as a greeting is from the start.
    size_t* unfinished = nullptr;
    std::span<std::byte> copy_to;
  };

  // Those beyond the endpoint's depth are for abandoned ones.
  static constexpr size_t kRequests = 2 * kDepths.send;

  bool HasRoom(const Session& session);
  absl::Status Greet(const std::shared_ptr<Session>& session);
  absl::StatusOr<bool> Start(const Request& request, const Slice& landing,
                             const RemoteSlice::Place& source);
  void Reap();
  void Finish(size_t index, const absl::Status& result);
  void Learn(Session& session, Kind kind, const absl::Status& result) const;
  void Abandon(Request& request);
  void Free(size_t index);
  void Forget(Session& session);
  void FailPort(const absl::Status& cause);

  std::array<fi_context2, kRequests> contexts_ = {};  // The provider may write to these.
  std::array<Request, kRequests> requests_;
  std::vector<size_t> free_;
  const std::unique_ptr<Endpoint> endpoint_;
  const std::shared_ptr<RegionCache> regions_;
  const Slice scratch_;
  Transport::PortFailed on_failure_;  // Null once it has been called.
  Sessions sessions_;
  size_t awaited_ = 0;
  size_t greetings_ = 0;
  size_t native_failures_ = 0;
  std::shared_future<bool> closed_;  // Valid from when closing begins.

  Mutex slots_mutex_;
  SegmentRef slots_;  // Set once, under the mutex, before a channel that needs it is connected.
  Hold slots_hold_ ABSL_GUARDED_BY(slots_mutex_);

  mutable Mutex error_mutex_;
  std::string last_error_ ABSL_GUARDED_BY(error_mutex_);
};

}  // namespace rdmad::libfabric
