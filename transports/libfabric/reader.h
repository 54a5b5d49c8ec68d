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
// Only closing an endpoint can stop a request (PINNED). A native request always ends, because the
// NIC gives up on a silent peer, so its channel waits for it. An emulated request ends only if the
// holder answers, which may be late or never. So an emulated request writes to a bounce buffer (a
// slot), and the bytes are copied to the target only if the channel is still waiting.
//
// The methods declared before Open are thread-safe. The rest are for the progress thread.
class Reader final : public Poller::Source {
 public:
  static constexpr Endpoint::Depths kDepths = {.send = 256, .receive = 256};

  // The state of one channel's requests.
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

  // Decodes the holder's address, and allocates the slots if reads are emulated. Blocks.
  absl::StatusOr<HolderAddress> Prepare(const std::string& holder_address);

  void Describe(std::map<std::string, std::string>& usage) const;

  Problem silence() const { return endpoint_->domain().silence(); }

  void Open(Account& account, const HolderAddress& holder);

  // Posts one request for the bytes of `target` from `offset_bytes` on. Returns how many bytes it
  // covers, or zero if it must wait. `unfinished` is incremented until those bytes have arrived.
  absl::StatusOr<uint64_t> Post(Account& account, const Slice& target, uint64_t offset_bytes,
                                const RemoteSlice::Place& source, size_t& unfinished);

  // Returns whether the NIC may still write to one of the account's targets.
  bool IsWriting(const Account& account) const;

  // Abandons the account's requests, and never touches it again. Requires !IsWriting(account).
  void Shut(Account& account);

  // For a request that the NIC never ends. Fails the port, and closes the endpoint on a new thread.
  void GiveUp(const absl::Status& cause);

  // Closes the endpoint. Returns true if the provider can no longer write. Blocks.
  bool Close();

  int fd() const override { return -1; }
  Poller::Next Step() override;

 private:
  enum class Kind : uint8_t { kFree, kGreeting, kNative, kEmulated };

  struct Request {
    Kind kind = Kind::kFree;
    Session* session = nullptr;  // Null once the session has ended.

    // Null if no channel waits for the request, as with every greeting.
    Account* account = nullptr;

    size_t* unfinished = nullptr;
    std::span<std::byte> copy_to;
  };

  // Twice the endpoint's depth, to leave room for abandoned requests.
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
