#include "transports/libfabric/reader.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/units.h"

namespace rdmad::libfabric {
namespace {

// Together these allow 32 MiB in flight from one holder, as on verbs.
constexpr uint64_t kMaxRequestBytes = 1 * kMiB;
constexpr size_t kMaxAwaitedOfHolder = 32;

// The rest of the endpoint's queue is for the provider's handshakes.
constexpr size_t kMaxAwaited = Reader::kDepths.send - 16;

// A holder's first request may take any free entry. A further request needs `holder's requests <
// (free entries - kReserve) / kShareDivisor`. So holders that have gone silent cannot fill the
// queue, unless there are more than kReserve of them (ALONE).
constexpr size_t kReserve = 64;
constexpr size_t kShareDivisor = 4;

// The size of a bounce buffer, and so the most that one emulated request reads.
constexpr uint64_t kSlotBytes = 32 * kKiB;

// EFA in 1.17 leaks one of its 8,448 entries for each failed native read. Reopen well before then.
constexpr size_t kMaxLeaked = 4096;

}  // namespace

Reader::Reader(std::unique_ptr<Endpoint> endpoint, std::shared_ptr<RegionCache> regions,
               Slice scratch, Transport::PortFailed on_failure)
    : endpoint_(std::move(endpoint)),
      regions_(std::move(regions)),
      scratch_(std::move(scratch)),
      on_failure_(std::move(on_failure)),
      sessions_(*endpoint_, std::bind_front(&Reader::Forget, this)) {
  for (size_t index = 0; index < kRequests; ++index) free_.push_back(index);
}

absl::StatusOr<HolderAddress> Reader::Prepare(const std::string& holder_address) {
  RDMAD_ASSIGN_OR_RETURN(HolderAddress holder,
                         HolderAddress::Decode(holder_address, endpoint_->name().size()));
  const MutexLock lock(slots_mutex_);
  if (endpoint_->reads_natively() || slots_ != nullptr) return holder;
  RDMAD_ASSIGN_OR_RETURN(SegmentRef slots,
                         Segment::Create(Segment::kUnlisted, kRequests * kSlotBytes));
  RDMAD_ASSIGN_OR_RETURN(slots_hold_, regions_->Register(Slice::Of(slots)));
  slots_ = std::move(slots);
  return holder;
}

void Reader::Describe(std::map<std::string, std::string>& usage) const {
  usage["holders"] = absl::StrCat(endpoint_->peers());
  const MutexLock lock(error_mutex_);
  if (!last_error_.empty()) usage["last_reading_error"] = last_error_;
}

// ---- Starting requests

void Reader::Open(Account& account, const HolderAddress& holder) {
  account.session = sessions_.Join(holder);
}

absl::StatusOr<uint64_t> Reader::Post(Account& account, const Slice& target, uint64_t offset_bytes,
                                      const RemoteSlice::Place& source, size_t& unfinished) {
  Session& session = *account.session;
  if (closed_.valid()) return Unavailable("the port has failed");
  RDMAD_RETURN_IF_ERROR(session.failure);
  if (session.state == Session::State::kGreeting || !HasRoom(session)) return 0;
  if (session.state != Session::State::kReady) {
    session.failure = Greet(account.session);
    RDMAD_RETURN_IF_ERROR(session.failure);
    return 0;
  }

  const uint64_t most_bytes =
      std::min({target.size_bytes - offset_bytes, source.size_bytes, kMaxRequestBytes,
                uint64_t{endpoint_->domain().info->ep_attr->max_msg_size}});
  Request request = {Kind::kNative, &session, &account, &unfinished};
  Slice landing = target.Part(offset_bytes, most_bytes);
  if (endpoint_->reads_natively()) {
    const auto local = regions_->FindLocalKey(*landing.segment, landing.offset_bytes);
    if (!local) return FailedPrecondition("a read's target is not registered");
    landing.size_bytes = std::min(most_bytes, local->size_bytes);
  } else {
    request.kind = Kind::kEmulated;
    request.copy_to = {landing.data(), std::min(most_bytes, kSlotBytes)};
    landing = {slots_, free_.back() * kSlotBytes, request.copy_to.size()};
  }
  RDMAD_ASSIGN_OR_RETURN(const bool started, Start(request, landing, source));
  if (!started) return 0;
  ++unfinished;
  ++account.awaited;
  ++session.awaited;
  ++awaited_;
  return landing.size_bytes;
}

bool Reader::HasRoom(const Session& session) {
  if (free_.empty()) sessions_.EvictOne();
  const size_t left = kMaxAwaited - awaited_ - greetings_;
  if (free_.empty() && left == kMaxAwaited) FailPort(Unavailable("too many reads never ended"));
  if (free_.empty() || left == 0) return false;
  return session.awaited == 0 || (session.awaited < kMaxAwaitedOfHolder &&
                                  kReserve + (kShareDivisor * session.awaited) < left);
}

// Reads one byte to force the handshake. Until the handshake, 1.17 emulates reads, and later
// releases hold them back, perhaps for ever.
absl::Status Reader::Greet(const std::shared_ptr<Session>& session) {
  if (session->state == Session::State::kNew) {
    RDMAD_ASSIGN_OR_RETURN(const bool entered, sessions_.Enter(session));
    if (!entered) return absl::OkStatus();
  }
  const RemoteSlice::Place byte = {session->holder.greeting_address, session->holder.greeting_key};
  RDMAD_ASSIGN_OR_RETURN(const bool started,
                         Start({Kind::kGreeting, session.get()}, scratch_, byte));
  if (!started) return absl::OkStatus();
  session->state = Session::State::kGreeting;
  ++session->abandoned;
  ++greetings_;
  return absl::OkStatus();
}

absl::StatusOr<bool> Reader::Start(const Request& request, const Slice& landing,
                                   const RemoteSlice::Place& source) {
  const auto local = regions_->FindLocalKey(*landing.segment, landing.offset_bytes);
  if (!local) return FailedPrecondition("a read's target is not registered");
  const size_t index = free_.back();
  RDMAD_ASSIGN_OR_RETURN(
      const bool started,
      endpoint_->Read({landing.data(), landing.size_bytes}, local->descriptor,
                      request.session->address, source.address, source.key, &contexts_[index]));
  if (!started) return false;
  free_.pop_back();
  requests_[index] = request;
  return true;
}

// ---- Ending requests

Poller::Next Reader::Step() {
  if (closed_.valid()) return Poller::Next::kTick;
  Reap();
  sessions_.Sweep();
  if (native_failures_ > kMaxLeaked && endpoint_->domain().is_efa_1_17()) {
    FailPort(Unavailable("libfabric 1.17 has leaked an entry for each of %d reads that failed",
                         native_failures_));
  }
  return Poller::Next::kTick;
}

void Reader::Reap() {
  absl::Status error = endpoint_->Poll([this](void* context, const absl::Status& result) {
    if (context != nullptr) Finish(static_cast<fi_context2*>(context) - contexts_.data(), result);
  });
  error.Update(endpoint_->DrainEvents());
  if (error.ok()) return;
  const MutexLock lock(error_mutex_);
  last_error_ = std::string(error.message());
}

void Reader::Finish(size_t index, const absl::Status& result) {
  Request& request = requests_.at(index);
  if (request.kind == Kind::kFree) return;
  if (request.account != nullptr) {
    if (result.ok() && request.kind == Kind::kEmulated) {
      std::copy_n(slots_->data() + (index * kSlotBytes), request.copy_to.size(),
                  request.copy_to.begin());
    }
    if (result.ok()) --*request.unfinished;
    request.account->progressed = true;
    request.account->failure.Update(result);
    Abandon(request);
  }
  if (request.session != nullptr) Learn(*request.session, request.kind, result);
  if (!result.ok() && request.kind == Kind::kNative) ++native_failures_;
  // After an error, EFA may still complete a greeting or an emulated read, so keep its context.
  if (result.ok() || request.kind == Kind::kNative || !endpoint_->domain().is_efa()) Free(index);
}

void Reader::Learn(Session& session, Kind kind, const absl::Status& result) const {
  using enum Session::State;
  const Domain& domain = endpoint_->domain();
  if (session.state != (kind == Kind::kGreeting ? kGreeting : kReady)) return;
  if (!result.ok() && !domain.is_efa()) {
    session.state = kEntered;  // The session's channels may share a connection, so greet again.
  } else if (kind == Kind::kGreeting) {
    session.failure.Update(result);
    // In 1.17 the first answer can overtake the handshake, which was sent just before it.
    session.state = ++session.greetings_answered == 1 && domain.is_efa_1_17() ? kEntered : kReady;
  }
}

void Reader::Abandon(Request& request) {
  --std::exchange(request.account, nullptr)->awaited;
  --request.session->awaited;
  --awaited_;
  ++request.session->abandoned;
}

void Reader::Free(size_t index) {
  const Request request = std::exchange(requests_[index], {});
  free_.push_back(index);
  if (request.session == nullptr) return;
  --request.session->abandoned;
  if (request.kind == Kind::kGreeting) --greetings_;
}

// Called when a peer leaves the address vector. EFA then drops the peer's operations silently, so
// free them here. Other providers complete them.
void Reader::Forget(Session& session) {
  Reap();
  for (size_t index = 0; index < kRequests; ++index) {
    Request& request = requests_[index];
    if (request.session != &session) continue;
    if (request.kind == Kind::kGreeting) --greetings_;
    request.session = nullptr;
    if (endpoint_->domain().is_efa()) Free(index);
  }
  session.abandoned = 0;
}

bool Reader::IsWriting(const Account& account) const {
  if (account.awaited == 0 || !endpoint_->reads_natively()) return false;
  return !closed_.valid() ||
         closed_.wait_for(std::chrono::seconds(0)) != std::future_status::ready || !closed_.get();
}

void Reader::Shut(Account& account) {
  for (size_t index = 0; account.awaited > 0; ++index) {
    if (requests_.at(index).account == &account) Abandon(requests_[index]);
  }
  if (!closed_.valid()) sessions_.Leave(account.session);
  account.session.reset();
}

void Reader::GiveUp(const absl::Status& cause) {
  if (closed_.valid()) return;
  closed_ = std::async(std::launch::async, &Endpoint::Close, endpoint_.get());
  FailPort(cause);
}

bool Reader::Close() {
  if (!closed_.valid())
    closed_ = std::async(std::launch::deferred, &Endpoint::Close, endpoint_.get());
  return closed_.get();
}

void Reader::FailPort(const absl::Status& cause) {
  if (on_failure_) std::exchange(on_failure_, nullptr)(Diagnose(Problem::kDeviceEvent, cause));
}

}  // namespace rdmad::libfabric
