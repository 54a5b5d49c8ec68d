#include "daemon/serve/relay_tree.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace rdmad::serve {
namespace {

// Beyond this, the readers of a new line all read from the holder (BOUNDED).
constexpr size_t kMaxLines = 16'384;

// Each hop delays a piece a little. Beyond this depth, it is better for a node to serve two
// readers.
constexpr int kMaxDepth = 16;

}  // namespace

wire::Place RelayTree::Join(const wire::Lease::Line& request, const wire::Process& reader,
                            uint64_t lease, std::weak_ptr<const void> subject) {
  wire::Place place;
  if (!relay_tree_.contains(request.id())) {
    std::erase_if(relay_tree_, [](const auto& entry) {
      return entry.second.subject.expired() || entry.second.readers.empty();
    });
    if (relay_tree_.size() >= kMaxLines) {
      place.set_ticket(++tickets_given_);
      return place;
    }
  }
  Line& line = relay_tree_[request.id()];
  line.subject = std::move(subject);
  Reader& self = line.readers[reader.node()];
  if (self.ticket == 0 || self.lease != lease) self = {reader, lease, ++tickets_given_};
  if (const auto left = line.readers.find(std::exchange(self.source, {}));
      left != line.readers.end()) {
    ++left->second.complaints;
  }

  place.set_ticket(self.ticket);
  self.depth = 1;
  if (const Reader* source = ChooseSource(line, self, request)) {
    self.source = source->process.node();
    self.depth = source->depth + 1;
    *place.mutable_relay() = source->process;
  }
  return place;
}

void RelayTree::Leave(uint64_t line, const std::string& node, uint64_t lease, bool complete) {
  const auto found = relay_tree_.find(line);
  if (found == relay_tree_.end()) return;
  auto& readers = found->second.readers;
  const auto reader = readers.find(node);
  if (reader == readers.end() || reader->second.lease != lease) return;
  reader->second.source.clear();
  reader->second.complete = complete;
  reader->second.depth = 0;
  if (!complete) readers.erase(reader);
}

// Drops only finished readers. An active reader may be missing just because this node has not yet
// heard that it joined, so it is dropped when its lease ends.
void RelayTree::OnMembersChanged(const catalog::Members& members) {
  for (auto& [id, line] : relay_tree_) {
    std::erase_if(line.readers, [&](const auto& entry) {
      return entry.second.complete && members.IsGone(entry.second.process);
    });
  }
}

const RelayTree::Reader* RelayTree::ChooseSource(const Line& line, const Reader& reader,
                                                 const wire::Lease::Line& request) {
  std::map<absl::string_view, int> load;
  for (const auto& [node, other] : line.readers) ++load[other.source];
  const auto cost = [&](const Reader& source) {
    return std::tuple(load[source.process.node()] + source.complaints, source.depth,
                      ~source.ticket);
  };
  const Reader* best = nullptr;
  for (const auto& [node, other] : line.readers) {
    const bool is_ahead = other.complete || other.ticket < reader.ticket;
    if (&other == &reader || !is_ahead || std::ranges::count(request.avoid(), node) > 0) continue;
    if (other.depth >= kMaxDepth) continue;
    if (best == nullptr || cost(other) < cost(*best)) best = &other;
  }
  return best;
}

}  // namespace rdmad::serve
