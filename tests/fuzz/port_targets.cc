// What strangers can send to the TCP data port, and what a peer can send from its own.
#include <sys/socket.h>

#include <array>

#include "common/check.h"
#include "kernels/delta.h"
#include "tests/fuzz/targets.h"
#include "transports/fixed_record.h"
#include "transports/tcp/protocol.h"
#include "transports/tcp/server.h"

namespace rdmad::test {
namespace {

constexpr uint64_t kGrantedBytes = 64;

// The server takes any listening socket. This one has no name that another process could know.
void TalkToDataPort(const std::string& bytes) {
  const auto listener = std::make_shared<Listener>(UniqueFd(socket(AF_UNIX, SOCK_STREAM, 0)),
                                                   Listener::WhenShort::kWait);
  sockaddr_storage name = {.ss_family = AF_UNIX};
  auto* const address = reinterpret_cast<sockaddr*>(&name);
  socklen_t size = sizeof(name);
  const UniqueFd reader(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0));
  RDMAD_CHECK(bind(listener->fd(), address, sizeof(sa_family_t)) == 0 &&
              listen(listener->fd(), 1) == 0 && getsockname(listener->fd(), address, &size) == 0 &&
              connect(reader.get(), address, size) == 0);
  std::ignore = send(reader.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  shutdown(reader.get(), SHUT_WR);

  const auto grants = std::make_shared<tcp::GrantTable>();
  const Grant grant =
      grants->Add({*Segment::Create(Segment::kUnlisted, kPageBytes), 0, kGrantedBytes});
  std::shared_ptr<Poller::Source> connection;
  tcp::NewServer(listener, grants, /*tls=*/nullptr, [&](auto accepted) {
    connection = std::move(accepted);
  })->Step();
  tcp::Response response = {};
  while (connection->Step() != Poller::Next::kFinished) {
    // Without the key, nothing but refusals may come back.
    if (recv(reader.get(), &response, sizeof(response), 0) > 0) {
      RDMAD_CHECK(response == tcp::Response::kRefused);
    }
  }
}

std::vector<std::string> DataPortSeeds() {
  return {EncodeRecord(tcp::Request{.size_bytes = kGrantedBytes}) + EncodeRecord(tcp::Request{})};
}

// Whatever it makes of a base, a delta of our own making must give the same.
void ApplyPeersDelta(const std::string& delta) {
  const std::vector<std::byte> base(1001, std::byte{0x5A});
  std::vector<std::byte> changed = base;
  if (!ApplyDelta(std::as_bytes(std::span(delta)), changed)) return;
  std::vector<std::byte> room(4 * base.size());
  std::vector<std::byte> rebuilt = base;
  RDMAD_CHECK(ApplyDelta(EncodeDelta(base, changed, room).value(), rebuilt) && rebuilt == changed);
}

std::vector<std::string> DeltaSeeds() { return {"\x03\x01\xFF\x02\x10\x80\x34\x12\xDF\x7F"}; }

constexpr auto kPortTargets = std::to_array<FuzzTarget>(
    {{"data_port", TalkToDataPort, DataPortSeeds}, {"delta", ApplyPeersDelta, DeltaSeeds}});

}  // namespace

std::span<const FuzzTarget> PortTargets() { return kPortTargets; }

}  // namespace rdmad::test
