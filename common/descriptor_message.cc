#include "common/descriptor_message.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "common/status.h"
#include "common/units.h"

namespace rdmad {
namespace {

constexpr size_t kMaxPayloadBytes = 64 * kKiB;

// Room for exactly one descriptor. The kernel closes any more that a sender attaches.
struct alignas(cmsghdr) Control {
  std::array<char, CMSG_LEN(sizeof(int))> bytes = {};
};

}  // namespace

absl::Status SendMessage(int socket, const DescriptorMessage& message) {
  iovec data = {const_cast<char*>(message.payload.data()), message.payload.size()};
  msghdr header = {.msg_iov = &data, .msg_iovlen = 1};
  Control control;
  if (message.descriptor.valid()) {
    header.msg_control = control.bytes.data();
    header.msg_controllen = control.bytes.size();
    cmsghdr* rights = CMSG_FIRSTHDR(&header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = control.bytes.size();
    const int fd = message.descriptor.get();
    std::memcpy(CMSG_DATA(rights), &fd, sizeof(fd));
  }
  if (sendmsg(socket, &header, MSG_NOSIGNAL | MSG_DONTWAIT) < 0)
    return ErrnoError(errno, "sendmsg");
  return absl::OkStatus();
}

absl::StatusOr<std::optional<DescriptorMessage>> ReceiveMessage(int socket) {
  std::array<char, kMaxPayloadBytes> buffer;
  iovec data = {buffer.data(), buffer.size()};
  Control control;
  msghdr header = {.msg_iov = &data,
                   .msg_iovlen = 1,
                   .msg_control = control.bytes.data(),
                   .msg_controllen = control.bytes.size()};
  ssize_t received = 0;
  while ((received = recvmsg(socket, &header, MSG_CMSG_CLOEXEC)) < 0) {
    if (errno == EAGAIN) return std::nullopt;
    if (errno != EINTR) return ErrnoError(errno, "recvmsg");
  }

  DescriptorMessage message;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&header); rights != nullptr &&
                                                      rights->cmsg_type == SCM_RIGHTS &&
                                                      rights->cmsg_len == control.bytes.size()) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(rights), sizeof(fd));
    message.descriptor.Reset(fd);
  }
  if (received == 0) return Unavailable("the connection was closed");
  if ((header.msg_flags & MSG_TRUNC) != 0) return InvalidArgument("a message was too long");
  if ((header.msg_flags & MSG_CTRUNC) != 0) {
    return ResourceExhausted("a descriptor was lost; raise this process's limit (ulimit -n)");
  }
  message.payload.assign(buffer.data(), static_cast<size_t>(received));
  return message;
}

}  // namespace rdmad
