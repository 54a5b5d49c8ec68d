// The client's gRPC, against a server that the test plays frame by frame.

#include "client/session/rpc_channel.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <array>
#include <future>
#include <map>
#include <optional>
#include <stdexcept>
#include <string>

#include "client/process/interruption.h"
#include "common/answered.h"
#include "rdmad/v1/daemon.pb.h"
#include "tests/support/matchers.h"

namespace rdmad::test {
namespace {

// From RFC 9113.
enum class FrameType : uint8_t { kHeaders = 1, kReset = 3, kSettings = 4, kPing = 6, kGoAway = 7 };
constexpr char kEndsStreamAndHeaders = 5;
constexpr size_t kPrefaceBytes = 24;
constexpr size_t kFrameHeaderBytes = 9;

class RpcChannelTest : public testing::Test {
 protected:
  RpcChannelTest() {
    std::array<int, 2> ends = {};
    EXPECT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    const timeval patience = {.tv_sec = 20};
    setsockopt(ends[1], SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience));
    server.Reset(ends[1]);
    channel.emplace(UniqueFd(ends[0]));
    Read(kPrefaceBytes);
    Write(FrameType::kSettings, "");
  }

  absl::Status Call(absl::Duration timeout = absl::Seconds(20)) {
    v1::TrimResponse response;
    return channel->Call(v1::TrimRequest(), response, timeout, /*interruptible=*/true);
  }

  // Returns once the server has the request. Streams are numbered 1, 3, 5 and so on.
  std::future<absl::Status> BeginCall() {
    auto outcome = std::async(std::launch::async, [this] { return Call(); });
    Expect(FrameType::kHeaders);
    return outcome;
  }

  // Skips frames up to one of that type, and returns its payload.
  std::string Expect(FrameType type) const {
    while (true) {
      const std::string header = Read(kFrameHeaderBytes);
      std::string payload = Read(static_cast<uint8_t>(header[2]));  // All are short here.
      if (static_cast<FrameType>(header[3]) == type) return payload;
    }
  }

  void Write(FrameType type, const std::string& payload, char stream = 0, char flags = 0) const {
    const std::string header = {
        0, 0, static_cast<char>(payload.size()), static_cast<char>(type), flags, 0, 0, 0, stream};
    const std::string frame = header + payload;
    EXPECT_EQ(send(server.get(), frame.data(), frame.size(), MSG_NOSIGNAL), std::ssize(frame));
  }

  void EndWith(char stream, const std::map<std::string, std::string>& trailers) const {
    const auto counted = [](const std::string& text) {
      return static_cast<char>(text.size()) + text;
    };
    std::string block;
    for (const auto& [name, value] : trailers) block += '\0' + counted(name) + counted(value);
    Write(FrameType::kHeaders, block, stream, kEndsStreamAndHeaders);
  }

  void Refuse(char stream, const std::string& text) const {
    EndWith(stream, {{"grpc-status", "5"}, {"grpc-message", text}, {kAnsweredTrailer, "1"}});
  }

  UniqueFd server;
  std::optional<session::RpcChannel> channel;

 private:
  std::string Read(size_t size) const {
    std::string bytes(size, '\0');
    if (size > 0 && recv(server.get(), bytes.data(), size, MSG_WAITALL) != std::ssize(bytes)) {
      throw std::runtime_error("the client sent less than was expected");
    }
    return bytes;
  }
};

TEST_F(RpcChannelTest, TheDaemonsErrorIsDecodedAndBreaksNothing) {
  auto call = BeginCall();
  Refuse(1, "caf%C3%A9 100%25 %zz %4 ");
  EXPECT_EQ(call.get(), absl::NotFoundError("café 100% %zz %4 "));
  EXPECT_FALSE(channel->broken());
}

TEST_F(RpcChannelTest, AnErrorThatIsNotTheDaemonsBreaksTheChannel) {
  auto call = BeginCall();
  EndWith(1, {{"grpc-status", "1"}, {"grpc-message", "shutting down"}});
  EXPECT_TRUE(Fails(call.get(), Code::kUnavailable, {"lost the connection", "shutting down"}));
  EXPECT_TRUE(channel->broken());
}

TEST_F(RpcChannelTest, SuccessWithoutAMessageIsAnError) {
  auto call = BeginCall();
  EndWith(1, {{"grpc-status", "0"}});
  EXPECT_TRUE(Fails(call.get(), Code::kUnavailable, {"malformed"}));
}

TEST_F(RpcChannelTest, AnswersReachTheirCallersInAnyOrder) {
  auto first = BeginCall();
  auto second = BeginCall();
  auto third = BeginCall();
  Refuse(3, "second");
  EXPECT_EQ(second.get().message(), "second");
  Refuse(1, "first");
  EXPECT_EQ(first.get().message(), "first");
  Refuse(5, "third");
  EXPECT_EQ(third.get().message(), "third");
}

TEST_F(RpcChannelTest, TheDaemonIsToldOfACallThatIsLateOrInterrupted) {  // BOUNDED
  const std::string cancel = {0, 0, 0, 8};
  EXPECT_TRUE(Fails(Call(absl::Milliseconds(10)), Code::kDeadlineExceeded, {"did not answer"}));
  EXPECT_EQ(Expect(FrameType::kReset), cancel);

  const auto always = [] { return true; };
  const auto ignore = [](absl::string_view) {};
  const process::InterruptionScope scope(always, ignore);
  EXPECT_TRUE(Fails(Call(), Code::kCancelled));
  EXPECT_EQ(Expect(FrameType::kReset), cancel);

  Refuse(1, "too late");
  auto next = BeginCall();
  Refuse(5, "in time");
  EXPECT_EQ(next.get().message(), "in time");
}

TEST_F(RpcChannelTest, AnIdleChannelAnswersPings) {
  Write(FrameType::kPing, "12345678");
  EXPECT_EQ(Expect(FrameType::kPing), "12345678");
}

TEST_F(RpcChannelTest, AGoAwayLetsAcceptedCallsEnd) {
  auto accepted = BeginCall();
  auto refused = BeginCall();
  Write(FrameType::kGoAway, {0, 0, 0, 1, 0, 0, 0, 0});
  EXPECT_TRUE(Fails(refused.get(), Code::kUnavailable, {"REFUSED_STREAM"}));
  EXPECT_TRUE(Fails(Call(), Code::kUnavailable, {"lost the connection"}));
  Refuse(1, "answered");
  EXPECT_EQ(accepted.get().message(), "answered");
  EXPECT_TRUE(channel->broken());
}

TEST_F(RpcChannelTest, AClosedSocketEndsEveryCall) {  // BOUNDED
  auto first = BeginCall();
  auto second = BeginCall();
  server.Reset();
  for (const absl::Status& outcome : {first.get(), second.get(), Call()}) {
    EXPECT_TRUE(Fails(outcome, Code::kUnavailable, {"lost the connection"}));
  }
}

TEST_F(RpcChannelTest, WritingToADeadDaemonRaisesNoSignal) {  // ALONE
  server.Reset();
  EXPECT_TRUE(Fails(Call(), Code::kUnavailable, {"lost the connection"}));
  EXPECT_TRUE(channel->broken());
}

}  // namespace
}  // namespace rdmad::test
