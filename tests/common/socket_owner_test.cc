#include "common/socket_owner.h"

#include <gtest/gtest.h>
#include <poll.h>

#include <string>
#include <utility>

#include "common/check.h"
#include "common/unique_fd.h"

namespace rdmad {
namespace {

UniqueFd NewTcpSocket(const SocketAddress& address) {
  return UniqueFd(socket(address.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
}

// The parameters are the host that is listened on, and the one that is dialled.
class SocketOwnerTest : public testing::TestWithParam<std::pair<std::string, std::string>> {
 protected:
  void SetUp() override {
    SocketAddress bound = Resolve({GetParam().first, 0}).value().front();
    listener = NewTcpSocket(bound);
    if (bind(listener.get(), bound.get(), bound.size) != 0) GTEST_SKIP() << "there is no IPv6";
    ASSERT_EQ(listen(listener.get(), 1), 0);
    ASSERT_EQ(getsockname(listener.get(), bound.get(), &bound.size), 0);
    const SocketAddress target =
        Resolve({GetParam().second, bound.ToHostPort().port}).value().front();
    caller = NewTcpSocket(target);
    if (!caller.valid()) GTEST_SKIP() << "there is no IPv6";
    ASSERT_EQ(connect(caller.get(), target.get(), target.size), 0);
  }

  UniqueFd TakeCall() const {
    return UniqueFd(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  }

  static void AwaitHangUp(const UniqueFd& socket) {
    pollfd wait = {.fd = socket.get(), .events = POLLRDHUP};
    RDMAD_CHECK(poll(&wait, 1, 30'000) == 1);
  }

  UniqueFd listener;
  UniqueFd caller;
};

TEST_P(SocketOwnerTest, EachEndKnowsTheOtherBeforeAndAfterTheAccept) {
  EXPECT_EQ(CheckCalleeIsOwnUser(caller.get()), absl::OkStatus());
  const UniqueFd callee = TakeCall();
  EXPECT_EQ(CheckCalleeIsOwnUser(caller.get()), absl::OkStatus());
  EXPECT_EQ(CheckCallerIsOwnUser(callee.get()), absl::OkStatus());
}

// The kernel shows uid 0 for a closed socket, whose bytes can still be read.
TEST_P(SocketOwnerTest, ACallerThatHasClosedIsNobodys) {
  ASSERT_EQ(send(caller.get(), "x", 1, 0), 1);
  caller.Reset();
  const UniqueFd callee = TakeCall();
  AwaitHangUp(callee);
  EXPECT_EQ(CheckCallerIsOwnUser(callee.get()).code(), absl::StatusCode::kCancelled);
}

TEST_P(SocketOwnerTest, ACalleeThatHasClosedDoesNotPassForItsListener) {
  TakeCall().Reset();
  AwaitHangUp(caller);
  EXPECT_EQ(CheckCalleeIsOwnUser(caller.get()).code(), absl::StatusCode::kCancelled);
}

INSTANTIATE_TEST_SUITE_P(Loopback, SocketOwnerTest,
                         testing::Values(std::pair("127.0.0.1", "127.0.0.1"),
                                         std::pair("::1", "::1"),
                                         std::pair("::ffff:127.0.0.1", "127.0.0.1"),
                                         std::pair("127.0.0.1", "::ffff:127.0.0.1")));

}  // namespace
}  // namespace rdmad
