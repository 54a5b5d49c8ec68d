#include "daemon/memory/preparation.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <bitset>
#include <utility>

#include "common/page_tables.h"

namespace rdmad::memory {
namespace {

// A loop whose steps are longer than this would hardly notice one cold segment.
constexpr absl::Duration kUnusedLifetime = absl::Minutes(5);

constexpr size_t kMaxNumaNodes = 1024;

// Only a hint, which a sandbox may refuse.
void PreferNumaNode(const Segment& segment, int node) {
  std::bitset<kMaxNumaNodes> mask;
  if (node < 0 || std::cmp_greater_equal(node, mask.size())) return;
  mask.set(node);
  syscall(SYS_mbind, segment.data(), segment.size_bytes(), MPOL_PREFERRED, &mask, mask.size(), 0);
}

}  // namespace

Preparation::Preparation(const std::shared_ptr<Mailbox>& mailbox, Spec spec, Task on_unused)
    : Activity(mailbox),
      segment_(spec.segment),
      predecessor_(spec.predecessor->id()),
      writer_(spec.writer),
      again_(std::move(spec.again)),
      expiry_(After(kUnusedLifetime, std::move(on_unused))) {
  Reply<void> filled = Then<void>([this](const absl::Status& result) { ready_ = result.ok(); });
  auto fill = [spec = std::move(spec), wanted = filled.interest().value_or(Interest())] {
    Segment& segment = *spec.segment;
    PreferNumaNode(segment, spec.predecessor->FindNumaNode());
    FillPageTables({segment.data(), segment.size_bytes()}, Access::kReadWrite,
                   [&] { return !wanted.expired(); });
    // An old kernel has done nothing so far.
    return wanted.expired() ? absl::CancelledError() : segment.Populate();
  };
  Offload(Work::kBlocking, std::move(fill), std::move(filled));
}

}  // namespace rdmad::memory
