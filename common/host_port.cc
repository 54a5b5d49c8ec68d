#include "common/host_port.h"

#include <netdb.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "common/status.h"
#include "common/text.h"

namespace rdmad {

absl::StatusOr<HostPort> HostPort::Parse(absl::string_view text) {
  const size_t colon = std::min(text.rfind(':'), text.size());
  absl::string_view host = text.substr(0, colon);
  const bool bracketed = absl::StartsWith(host, "[") && absl::EndsWith(host, "]");
  if (bracketed) host = host.substr(1, host.size() - 2);
  const auto belongs = [bracketed](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains(bracketed ? ":.%" : "-._", c);
  };
  uint32_t port = 0;
  if (host.empty() || !std::ranges::all_of(host, belongs) || colon == text.size() ||
      !absl::SimpleAtoi(text.substr(colon + 1), &port) || port > UINT16_MAX) {
    return InvalidArgument("%s is not HOST:PORT; write one such as 10.0.0.1:7450 or [::1]:7450",
                           Quote(text));
  }
  return HostPort{std::string(host), static_cast<uint16_t>(port)};
}

HostPort HostPort::FromUri(absl::string_view uri) {
  const absl::string_view path = uri.substr(uri.find(':') + 1);
  return Parse(absl::StrReplaceAll(path, {{"%5B", "["}, {"%5D", "]"}})).value_or(HostPort());
}

std::string HostPort::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

HostPort SocketAddress::ToHostPort() const {
  std::array<char, NI_MAXHOST> host = {};
  std::array<char, NI_MAXSERV> service = {};
  uint32_t port = 0;
  if (getnameinfo(get(), size, host.data(), host.size(), service.data(), service.size(),
                  NI_NUMERICHOST | NI_NUMERICSERV) != 0 ||
      !absl::SimpleAtoi(service.data(), &port)) {
    return {};
  }
  return {host.data(), static_cast<uint16_t>(port)};
}

bool SocketAddress::IsLoopback() const {
  const std::string host = ToHostPort().host;
  return absl::StartsWith(host, "127.") || host == "::1";
}

bool SocketAddress::IsWildcard() const {
  const std::string host = ToHostPort().host;
  return host == "0.0.0.0" || host == "::";
}

absl::StatusOr<std::vector<SocketAddress>> Resolve(const HostPort& endpoint) {
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* head = nullptr;
  const std::string port = absl::StrCat(endpoint.port);
  if (const int rc = getaddrinfo(endpoint.host.c_str(), port.c_str(), &hints, &head); rc != 0) {
    return Unavailable("cannot resolve host %s: %s; check the name, or use an IP address",
                       Quote(endpoint.host), gai_strerror(rc));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(head, freeaddrinfo);
  std::vector<SocketAddress> addresses;
  for (const addrinfo* entry = head; entry != nullptr; entry = entry->ai_next) {
    SocketAddress& address = addresses.emplace_back();
    address.size = entry->ai_addrlen;
    std::memcpy(&address.storage, entry->ai_addr, entry->ai_addrlen);
  }
  return addresses;
}

}  // namespace rdmad
