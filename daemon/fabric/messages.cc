#include "daemon/fabric/messages.h"

#include <array>

#include "common/text.h"

namespace rdmad::fabric {
namespace {

constexpr size_t kMaxMessageBytes = 2048;

// Messages come from drivers and peers, and a protobuf string that is not UTF-8 would not parse.
std::string AsText(const std::string& message) {
  return Abbreviate(Printable(message), kMaxMessageBytes);
}

}  // namespace

wire::RemoteSlice ToWire(const RemoteSlice& slice) {
  wire::RemoteSlice message;
  message.set_address(slice.address);
  message.set_key(slice.key);
  for (const auto& [offset_bytes, address, key] : slice.boundaries) {
    wire::RemoteSlice::Boundary& boundary = *message.add_boundaries();
    boundary.set_offset(offset_bytes);
    boundary.set_address(address);
    boundary.set_key(key);
  }
  return message;
}

RemoteSlice FromWire(const wire::RemoteSlice& message) {
  constexpr size_t kMaxBoundaries = 65'536;  // More than any NIC's registrations of a segment.
  RemoteSlice slice = {message.address(), message.key()};
  for (const wire::RemoteSlice::Boundary& boundary : message.boundaries()) {
    if (slice.boundaries.size() == kMaxBoundaries) break;
    slice.boundaries.push_back({boundary.offset(), boundary.address(), boundary.key()});
  }
  return slice;
}

wire::Finding ToWire(const Finding& finding) {
  wire::Finding message;
  message.set_code(TextOf(finding.problem).code);
  message.set_message(AsText(finding.message));
  return message;
}

Finding FromWire(const wire::Finding& message) {
  return {ProblemWithCode(message.code()), AsText(message.message())};
}

wire::Ports ToWire(const LocalPorts& ports) {
  wire::Ports message;
  for (const LocalPort& port : ports) {
    wire::Ports::Port& entry = *message.add_ports();
    entry.set_transport(port.transport);
    entry.set_name(port.info.name);
    entry.set_link_layer(port.info.link_layer);
    entry.set_subnet(port.info.subnet);
    entry.set_address(AsText(port.info.address));
    entry.set_rated_gbps(port.info.rated_gbps);
    entry.set_lanes(port.info.lanes);
    entry.set_gpu_group(port.role.gpu_group);
    entry.set_is_for_storage(port.role.is_for_storage);
    if (port.port == nullptr) *entry.mutable_obstacle() = ToWire(Finding::Of(port.verdict));
  }
  return message;
}

v1::Finding ToApi(const Finding& finding) {
  constexpr auto kSeverities = std::to_array({"note", "warning", "error"});
  const ProblemText& text = TextOf(finding.problem);
  v1::Finding message;
  message.set_code(text.code);
  message.set_severity(kSeverities.at(static_cast<size_t>(text.severity)));
  message.set_message(AsText(finding.message));
  message.set_consequence(text.consequence);
  message.set_fix(text.fix);
  return message;
}

}  // namespace rdmad::fabric
