#include "daemon/pull/staged_sources.h"

#include <algorithm>
#include <map>
#include <string>

#include "daemon/pull/receiver.h"

namespace rdmad::pull {

void StagedSources::Write(const std::string& node, v1::Staged& staged) const {
  std::map<absl::string_view, uint64_t> by_transport;
  const auto add = [&](uint64_t segment, uint64_t offset_bytes, absl::string_view transport) {
    by_transport[transport] += plan->wanted_bytes[staged.sources().size()];
    v1::Staged::Source& source = *staged.add_sources();
    source.set_segment(segment);
    source.set_offset(offset_bytes);
  };
  for (const uint64_t segment : part_segments) add(segment, 0, kSameNode);
  uint64_t wire_bytes = 0;
  for (const auto& [copy, piece] : *locations) {
    add(copies[copy].segment, piece->offset_bytes, piece->transport);
    if (piece->transport != kSameNode) wire_bytes += piece->wire_bytes();
  }
  staged.set_wire_bytes(wire_bytes);
  for (const auto& [transport, bytes] : by_transport) {
    (*staged.mutable_bytes_by_transport())[std::string(transport)] = bytes;
  }
  if (!by_transport.contains(kSameNode)) return;
  v1::Route& route = *staged.add_routes();
  route.set_node(node);
  route.set_transport(kSameNode);
  route.set_reason("It was pushed on this node, so it is copied straight from the snapshot.");
  auto& routes = *staged.mutable_routes();
  std::rotate(routes.pointer_begin(), routes.pointer_end() - 1, routes.pointer_end());
}

}  // namespace rdmad::pull
