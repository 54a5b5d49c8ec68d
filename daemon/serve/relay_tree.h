#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "daemon/catalog/view.h"

namespace rdmad::serve {

// How a holder spreads its readers over each other. Readers that want the same pieces form a
// *line*. Only the first reads from the holder, and each later reader reads from the least busy
// node ahead of it. So readers that come together form chains, and late readers share the finished
// copies.
class RelayTree {
 public:
  // Chooses a reader's source. A reader that joins again keeps its ticket, and gets a new source.
  // The line lasts no longer than `subject`.
  wire::Place Join(const wire::Lease::Line& request, const wire::Process& reader, uint64_t lease,
                   std::weak_ptr<const void> subject);

  // A reader that is `complete` stays, as a source for others.
  void Leave(uint64_t line, const std::string& node, uint64_t lease, bool complete);

  void OnMembersChanged(const catalog::Members& members);

 private:
  struct Reader {
    wire::Process process;
    uint64_t lease = 0;
    uint64_t ticket = 0;
    std::string source;  // The node that it is reading from, unless that is the holder.
    int depth = 0;       // Hops from a finished copy.
    bool complete = false;
    int complaints = 0;  // From readers that gave up on it.
  };
  struct Line {
    std::weak_ptr<const void> subject;
    std::map<std::string, Reader> readers;  // By node.
  };

  static const Reader* ChooseSource(const Line& line, const Reader& reader,
                                    const wire::Lease::Line& request);

  std::map<uint64_t, Line> relay_tree_;
  uint64_t tickets_given_ = 0;
};

}  // namespace rdmad::serve
