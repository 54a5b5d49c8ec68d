#include "daemon/memory/preparation.h"

#include <utility>

#include "common/page_tables.h"
#include "common/status.h"

namespace rdmad::memory {
namespace {

// A loop whose steps are longer than this would hardly notice one cold segment.
constexpr absl::Duration kUnusedLifetime = absl::Minutes(5);

}  // namespace

Preparation::Preparation(const std::shared_ptr<Mailbox>& mailbox, Spec spec, Task on_unused)
    : Activity(mailbox),
      segment_(spec.segment),
      predecessor_(spec.predecessor->id()),
      writer_(spec.writer),
      again_(std::move(spec.again)),
      expiry_(After(kUnusedLifetime, std::move(on_unused))) {
  Reply<void> filled = Then<void>([this, like = spec.predecessor](const absl::Status& result) {
    ready_ = result.ok();
    if (ready_) registration_.emplace(this->mailbox(), segment_, *like);
  });
  auto fill = [spec = std::move(spec), wanted = filled.interest().value_or(Interest())] {
    Segment& segment = *spec.segment;
    segment.PreferNumaNode(spec.predecessor->FindNumaNode());
    if (spec.predecessor->prefers_huge_pages()) {
      segment.PreferHugePages();
      RDMAD_RETURN_IF_ERROR(segment.Populate());
    }
    FillPageTables({segment.data(), segment.size_bytes()}, Access::kReadWrite,
                   [&] { return !wanted.expired(); });
    // FillPageTables does nothing on an old kernel, so populate the segment as well.
    return wanted.expired() ? absl::CancelledError() : segment.Populate();
  };
  Offload(Work::kBlocking, std::move(fill), std::move(filled));
}

}  // namespace rdmad::memory
