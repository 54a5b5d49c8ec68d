// What TLS adds to the conformance suite's contract.

#include <openssl/ssl.h>
#include <sys/socket.h>

#include <array>
#include <future>
#include <string>
#include <vector>

#include "common/status.h"
#include "tests/support/matchers.h"
#include "tests/transports/certificates.h"
#include "transports/fixed_record.h"
#include "transports/probe.h"
#include "transports/tcp/protocol.h"
#include "transports/tcp/socket.h"
#include "transports/tcp/tcp_transport.h"

namespace rdmad::test {
namespace {

using Next = Poller::Next;

// Two streams that have shaken hands, with the ciphertext between them in the test's hands.
class TlsPair {
 public:
  explicit TlsPair(uint64_t bytes_per_key = tcp::Tls::kBytesPerKey) {
    const std::shared_ptr<tcp::Tls> tls = TlsFrom(SelfSigned(), bytes_per_key);
    std::array<int, 2> ends = {};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), 0);
    holder_ = Must(tls->Wrap(UniqueFd(ends[0]), tcp::Tls::Role::kHolder));
    reader_ = Must(tls->Wrap(UniqueFd(ends[1]), tcp::Tls::Role::kReader));
    std::array<std::byte, 1> nothing = {};
    for (int flight = 0; flight < 2; ++flight) {
      EXPECT_EQ(Must(reader_->Receive(nothing)) + Must(holder_->Receive(nothing)), 0U);
    }
  }

  // Has the holder send `text`, and returns the ciphertext in place of delivering it.
  std::string Seal(const std::string& text) {
    EXPECT_EQ(Must(holder_->Send(std::as_bytes(std::span(text)), false)), text.size());
    std::string sealed(text.size() + kKiB, '\0');
    sealed.resize(Must(tcp::ReceiveSome(reader_->fd(), std::as_writable_bytes(std::span(sealed)))));
    return sealed;
  }

  void Deliver(const std::string& sealed) {
    EXPECT_EQ(Must(tcp::SendSome(holder_->fd(), std::as_bytes(std::span(sealed)))), sealed.size());
  }

  absl::StatusOr<std::string> Open(size_t size_bytes) {
    std::string text(size_bytes, '\0');
    RDMAD_ASSIGN_OR_RETURN(const size_t received,
                           reader_->Receive(std::as_writable_bytes(std::span(text))));
    return text.substr(0, received);
  }

  Next ReaderWaitsFor() const { return reader_->WaitFor(Next::kReadable); }

  tcp::Stream& holder() { return *holder_; }

 private:
  std::unique_ptr<tcp::Stream> holder_;
  std::unique_ptr<tcp::Stream> reader_;
};

TEST(TlsStream, BytesThatWereReadAheadDoNotWaitForTheSocket) {
  TlsPair pair;
  const std::string first = pair.Seal("first");
  const std::string second = pair.Seal("second");
  const std::string third = pair.Seal("third");
  pair.Deliver(first + second + third.substr(0, 10));
  EXPECT_EQ(Must(pair.Open(5)), "first");
  EXPECT_EQ(pair.ReaderWaitsFor(), Next::kEither);
  EXPECT_EQ(Must(pair.Open(100)), "second");
  EXPECT_EQ(pair.ReaderWaitsFor(), Next::kReadable);  // Half a record must not make it spin.
  pair.Deliver(third.substr(10));
  EXPECT_EQ(Must(pair.Open(5)), "third");
  EXPECT_EQ(pair.ReaderWaitsFor(), Next::kReadable);
}

TEST(TlsStream, BytesThatAFullSocketLeftBehindAreStillSent) {
  TlsPair pair;
  const int least = 1;
  ASSERT_EQ(setsockopt(pair.holder().fd(), SOL_SOCKET, SO_SNDBUF, &least, sizeof(least)), 0);
  const std::string text(100 * kKiB, 'w');
  ASSERT_EQ(Must(pair.holder().Send(std::as_bytes(std::span(text)), false)), text.size());
  std::string arrived = Must(pair.Open(text.size()));
  ASSERT_LT(arrived.size(), text.size());
  // As a holder that has answered, and waits for the next request.
  while (pair.holder().WaitFor(Next::kReadable) == Next::kEither) {
    std::array<std::byte, 1> nothing = {};
    ASSERT_EQ(Must(pair.holder().Receive(nothing)), 0U);
    arrived += Must(pair.Open(text.size()));
  }
  EXPECT_EQ(arrived, text);
}

TEST(TlsStream, NoChangeToARecordGetsThrough) {  // CHECKED
  const size_t size = TlsPair().Seal("weights").size();
  for (size_t at = 0; at < size; ++at) {
    TlsPair pair;
    std::string sealed = pair.Seal("weights");
    sealed[at] ^= 1;
    pair.Deliver(sealed);
    const absl::StatusOr<std::string> opened = pair.Open(7);
    EXPECT_EQ(opened.value_or(""), "") << at;  // A longer length makes it wait.
    if (at < SSL3_RT_HEADER_LENGTH) continue;
    EXPECT_EQ(Finding::Of(opened.status()).problem, Problem::kCorruptData) << at;
  }
}

TEST(TlsStream, ARecordCannotBeReplayed) {
  TlsPair pair;
  const std::string sealed = pair.Seal("weights");
  pair.Deliver(sealed + sealed);
  EXPECT_EQ(Must(pair.Open(7)), "weights");
  EXPECT_TRUE(Fails(pair.Open(7), Code::kDataLoss));
}

TEST(TlsStream, AWornKeyIsReplaced) {
  TlsPair pair(/*bytes_per_key=*/8);
  std::vector<size_t> sizes;
  for (int i = 0; i < 4; ++i) {
    const std::string sealed = pair.Seal("four");
    sizes.push_back(sealed.size());
    pair.Deliver(sealed);
    EXPECT_EQ(Must(pair.Open(4)), "four");
  }
  constexpr size_t kRecord = 22 + 4;
  constexpr size_t kKeyUpdate = 22 + 5;
  EXPECT_EQ(sizes, (std::vector{kRecord, kRecord, kKeyUpdate + kRecord, kRecord}));
}

std::shared_ptr<Port> OpenTcpPort(std::shared_ptr<tcp::Tls> tls) {
  const TcpOptions options = {.listen = {"127.0.0.1", 0},
                              .streams = 1,
                              .threads = 1,
                              .tls = std::move(tls),
                              .stall_timeout = absl::Seconds(3)};
  return Must(Must(NewTcpTransport(options))->Open("tcp", nullptr));
}

std::future<absl::Status> StartProbe(Port& reader, Channel& channel, const RemoteSlice& pattern) {
  std::promise<absl::Status> promise;
  std::future<absl::Status> result = promise.get_future();
  Probe(reader, channel, pattern, [promise = std::move(promise)](const absl::Status& read) mutable {
    promise.set_value(read);
  });
  return result;
}

absl::Status ProbeBetween(const std::shared_ptr<Port>& reader,
                          const std::shared_ptr<Port>& holder) {
  const std::unique_ptr<Channel> channel = Must(reader->Dial(1));
  const Accepted accepted = Must(holder->Accept(channel->address()));
  RDMAD_RETURN_IF_ERROR(channel->Connect(accepted.address, "127.0.0.1"));
  const Grant pattern = Must(holder->Expose(Must(NewProbePattern(kProbeBytes))));
  return StartProbe(*reader, *channel, pattern.remote).get();
}

TEST(TlsPort, EachEndChecksTheOthersCaAndName) {
  TlsFiles ours = SelfSigned();
  TlsFiles misnamed = SelfSigned("other");
  TlsFiles foreign = SelfSigned();
  ours.ca = misnamed.ca = ours.ca + misnamed.ca;
  foreign.ca += ours.ca;
  const std::shared_ptr<Port> port = OpenTcpPort(TlsFrom(ours));
  for (const auto& [files, why] :
       {std::pair(misnamed, "hostname mismatch"), {foreign, "self-signed"}}) {
    const std::shared_ptr<Port> other = OpenTcpPort(TlsFrom(files));
    const absl::Status refused = ProbeBetween(port, other);
    EXPECT_TRUE(Fails(refused, Code::kUnavailable, {"was refused", why}));
    EXPECT_EQ(Finding::Of(refused).problem, Problem::kTlsFailed);
    EXPECT_FALSE(ProbeBetween(other, port).ok());
  }
  EXPECT_TRUE(Succeeds(ProbeBetween(port, port)));
}

TEST(TlsPort, NeitherEndFallsBackToClearText) {
  const std::shared_ptr<Port> secure = OpenTcpPort(TlsFrom(SelfSigned()));
  const std::shared_ptr<Port> clear = OpenTcpPort(nullptr);
  EXPECT_FALSE(ProbeBetween(secure, clear).ok());
  EXPECT_FALSE(ProbeBetween(clear, secure).ok());
  EXPECT_TRUE(Succeeds(ProbeBetween(secure, secure)));
  EXPECT_TRUE(Succeeds(ProbeBetween(clear, clear)));
}

TEST(TlsPort, ASilentHolderGetsNoKeyAndHoldsUpNothing) {  // ALONE, BOUNDED
  const std::shared_ptr<Port> port = OpenTcpPort(TlsFrom(SelfSigned()));
  const UniqueFd silent = Must(tcp::Listen({"127.0.0.1", 0}));
  const tcp::HolderAddress address = {Must(tcp::LocalAddress(silent.get())).ToHostPort().port,
                                      0x0123'4567'89AB'CDEF, 0x1357'9BDF'0246'8ACE};
  const std::unique_ptr<Channel> channel = Must(port->Dial(1));
  ASSERT_TRUE(Succeeds(channel->Connect(EncodeRecord(address), "127.0.0.1")));
  std::future<absl::Status> stalled = StartProbe(*port, *channel, {address.address, address.key});

  EXPECT_TRUE(Succeeds(ProbeBetween(port, port)));  // On the same, and only, thread.
  EXPECT_TRUE(Fails(stalled.get(), Code::kDeadlineExceeded));
  const UniqueFd connection(accept(silent.get(), nullptr, nullptr));
  std::string heard(16 * kKiB, '\0');
  heard.resize(Must(tcp::ReceiveSome(connection.get(), std::as_writable_bytes(std::span(heard)))));
  EXPECT_EQ(heard.front(), SSL3_RT_HANDSHAKE);
  EXPECT_EQ(heard.find(EncodeRecord(address.key)), std::string::npos);
}

// As a GPU's is to the CPU.
class UnmappedMemory final : public GpuMemory {
 public:
  std::byte* data() const override { return nullptr; }
  absl::StatusOr<UniqueFd> Share() const override { return absl::UnimplementedError(""); }
  absl::StatusOr<int> DmaBuf() override { return Share().status(); }
  absl::Status AdmitPeer(const GpuInfo& /*peer*/) override { return Share().status(); }
};

TEST(TlsPort, AGpuSegmentIsAnErrorAtEitherEnd) {
  const Slice on_gpu = {std::make_shared<Segment>(1, kKiB, std::make_shared<Gpu>(nullptr),
                                                  std::make_shared<UnmappedMemory>()),
                        0, kKiB};
  const std::shared_ptr<Port> port = OpenTcpPort(TlsFrom(SelfSigned()));
  EXPECT_TRUE(Fails(port->Expose(on_gpu), Code::kInvalidArgument, {"host memory"}));

  const std::unique_ptr<Channel> channel = Must(port->Dial(1));
  const Accepted accepted = Must(port->Accept(channel->address()));
  ASSERT_TRUE(Succeeds(channel->Connect(accepted.address, "127.0.0.1")));
  const Grant grant = Must(port->Expose(Must(NewProbePattern(kKiB))));
  std::promise<absl::Status> promise;
  std::future<absl::Status> read = promise.get_future();
  channel->Read(grant.remote, on_gpu,
                [promise = std::move(promise)](const absl::Status& result) mutable {
                  promise.set_value(result);
                });
  EXPECT_TRUE(Fails(read.get(), Code::kInvalidArgument, {"host memory"}));
}

}  // namespace
}  // namespace rdmad::test
