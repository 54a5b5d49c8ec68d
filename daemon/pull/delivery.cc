#include "daemon/pull/delivery.h"

#include <algorithm>
#include <map>
#include <utility>

#include "common/status.h"
#include "daemon/gpu/movement.h"
#include "daemon/pull/receiver.h"

namespace rdmad::pull {
namespace {

constexpr uint64_t kMirrorAlignmentBytes = 64;

bool IsOn(const std::string& gpu, const memory::Extents& extents,
          const engine::StagedPiece& piece) {
  return extents.IsOnGpu(piece.offset_bytes, piece.piece->size_bytes) &&
         extents.on_gpu->gpu()->info().uuid == gpu;
}

// Pieces of the reader's own copy are not mirrored: if they spilled, the GPU had no room for them.
bool IsWorthMirroring(const StagedSources& sources, const CopyLayout::Location& location) {
  const StagedSources::Copy& copy = sources.copies[location.copy];
  return !copy.is_own && !IsOn(sources.gpu, copy.extents, *location.piece);
}

uint64_t MeasureMirror(const StagedSources& sources) {
  uint64_t size_bytes = 0;
  for (const CopyLayout::Location& location : *sources.locations) {
    if (!IsWorthMirroring(sources, location)) continue;
    size_bytes += RoundUp(location.piece->piece->size_bytes, kMirrorAlignmentBytes);
  }
  return size_bytes;
}

// A copy between GPUs can be damaged just as a transfer can, so it too is checked (CHECKED).
absl::Status FillMirror(gpu::Gpus& gpus, StagedSources& sources) {
  Gpu& gpu = *sources.mirror->gpu();
  gpu::SliceBatch batch;
  std::vector<uint64_t> checksums;
  for (uint64_t end = 0; const CopyLayout::Location& location : *sources.locations) {
    const engine::StagedPiece& piece = *location.piece;
    const Slice target = {sources.mirror, end, piece.piece->size_bytes};
    if (!IsWorthMirroring(sources, location) ||
        end + target.size_bytes > sources.mirror->size_bytes() ||
        !sources.mirror_offsets_bytes.try_emplace(&piece, end).second) {
      continue;
    }
    memory::Buffer& buffer = *sources.copies[location.copy].buffer;
    RDMAD_ASSIGN_OR_RETURN(Slice source,
                           buffer.ReadFrom(gpu, piece.offset_bytes, target.size_bytes));
    batch.copies.push_back({std::move(source), target});
    if (piece.checksum) {
      batch.hashed.push_back(target);
      checksums.push_back(*piece.checksum);
    }
    end += RoundUp(target.size_bytes, kMirrorAlignmentBytes);
  }
  RDMAD_ASSIGN_OR_RETURN(const gpu::Batch::Results results, gpu::Run(gpus, gpu, batch));
  if (results.checksums == checksums) return absl::OkStatus();
  return Diagnose(Problem::kGpuFailed,
                  DataLoss("a piece was damaged on its way to %s", gpu.info().uuid));
}

// Writes back the bytes that the reader will read from host memory, and releases the extents that
// it cannot map.
absl::Status BringHome(StagedSources& sources) {
  const auto let_go = [&](memory::Extents& extents) {
    const bool is_far = extents.on_gpu != nullptr && extents.on_gpu->gpu_uuid() != sources.gpu;
    if (is_far) extents = {extents.home};
    return is_far;
  };
  for (auto& [part, extents] : sources.parts) {
    const uint64_t gpu_bytes = extents.gpu_bytes;
    if (let_go(extents)) RDMAD_RETURN_IF_ERROR(part->buffer->ReadAtHome(0, gpu_bytes).status());
  }
  for (StagedSources::Copy& copy : sources.copies) let_go(copy.extents);
  for (const auto& [index, piece] : *sources.locations) {
    const StagedSources::Copy& copy = sources.copies[index];
    if (IsOn(sources.gpu, copy.extents, *piece) || sources.mirror_offsets_bytes.contains(piece)) {
      continue;
    }
    const auto at_home = copy.buffer->ReadAtHome(piece->offset_bytes, piece->piece->size_bytes);
    if (at_home.ok()) continue;
    copy.table->Withdraw();  // Its GPU has failed, so the next try must fetch these anew (ALONE).
    return at_home.status();
  }
  return absl::OkStatus();
}

void WritePart(const StagedSources::Part& local, v1::Staged::Source& source) {
  const auto& [part, extents] = local;
  if (extents.on_gpu == nullptr) return source.set_segment(extents.home->id());
  if (extents.gpu_bytes == parts::SizeOf(*part->index, part->arrangement.get())) {
    return source.set_segment(extents.on_gpu->id());
  }
  v1::Staged::Split& split = *source.mutable_split();
  split.set_gpu_segment(extents.on_gpu->id());
  split.set_gpu_bytes(extents.gpu_bytes);
  split.set_host_segment(extents.home->id());
}

void WritePiece(const StagedSources& sources, const CopyLayout::Location& location,
                v1::Staged::Source& source) {
  const engine::StagedPiece& piece = *location.piece;
  if (const auto mirrored = sources.mirror_offsets_bytes.find(&piece);
      mirrored != sources.mirror_offsets_bytes.end()) {
    source.set_segment(sources.mirror->id());
    source.set_offset(mirrored->second);
    return;
  }
  const memory::Extents& extents = sources.copies[location.copy].extents;
  const bool is_on_gpu = extents.IsOnGpu(piece.offset_bytes, piece.piece->size_bytes);
  source.set_segment((is_on_gpu ? extents.on_gpu : extents.home)->id());
  source.set_offset(piece.offset_bytes);
  if (!is_on_gpu && !sources.gpu.empty()) source.set_size_bytes(piece.piece->size_bytes);
}

}  // namespace

void StagedSources::Write(const std::string& node, v1::Staged& staged) const {
  std::map<absl::string_view, uint64_t> by_transport;
  const auto add = [&](absl::string_view transport) -> v1::Staged::Source& {
    by_transport[transport] += plan->wanted_bytes[staged.sources().size()];
    return *staged.add_sources();
  };
  for (const Part& part : parts) WritePart(part, add(kSameNode));
  uint64_t wire_bytes = 0;
  for (const CopyLayout::Location& location : *locations) {
    WritePiece(*this, location, add(location.piece->transport));
    if (location.piece->transport != kSameNode) wire_bytes += location.piece->wire_bytes();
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

Delivery::Delivery(const Dependencies& deps, Spec spec, Reply<StagedSourcesRef> done)
    : Activity(deps.pull_service.mailbox()),
      deps_(deps),
      spec_(std::make_shared<Spec>(std::move(spec))),
      done_(std::move(done)) {
  StagedSources& sources = spec_->sources;
  const auto hold = [&](const memory::Buffer& buffer) {
    memory::Extents extents = buffer.Hold();
    has_far_extents_ |= extents.on_gpu != nullptr && extents.on_gpu->gpu_uuid() != sources.gpu;
    return extents;
  };
  for (auto& [part, extents] : sources.parts) extents = hold(*part->buffer);
  for (StagedSources::Copy& copy : sources.copies) copy.extents = hold(*copy.buffer);

  if (!sources.gpu.empty() && !std::ranges::all_of(sources.copies, &StagedSources::Copy::is_own)) {
    Offload(
        Work::kCompute, [spec = spec_] { return MeasureMirror(spec->sources); },
        IfOk<uint64_t>(std::bind_front(&Delivery::Allocate, this)));
  } else {
    OnStageDone();
  }
}

void Delivery::Allocate(uint64_t size_bytes) {
  if (size_bytes == 0) return OnStageDone();
  spec_->mirror.size_bytes = size_bytes;
  deps_.memory.Send(&memory::Memory::AllocateOnGpu, spec_->mirror,
                    IfOk<memory::Lent>(std::bind_front(&Delivery::Mirror, this)));
}

void Delivery::Mirror(memory::Lent lent) {
  spec_->sources.mirror = std::move(lent.on_gpu);
  spec_->sources.host_staging = std::move(lent.host_staging);
  if (spec_->sources.mirror == nullptr) return OnStageDone();
  const auto fill = [gpus = deps_.gpus, spec = spec_] {
    StagedSources& sources = spec->sources;
    if (const absl::Status filled = FillMirror(*gpus, sources); !filled.ok()) {
      sources.mirror.reset();
      sources.mirror_offsets_bytes.clear();
      sources.host_staging = Finding::Of(filled);
    }
    return absl::OkStatus();
  };
  Offload(Work::kGpu, fill, Then<void>([this](const absl::Status& offloaded) {
            offloaded.ok() ? OnStageDone() : OnError(offloaded);
          }));
}

void Delivery::OnAllArrived() { OnStageDone(); }

void Delivery::OnStageDone() {
  if (--stages_left_ > 0) return;
  if (!has_far_extents_)
    return done_(std::make_shared<const StagedSources>(std::move(spec_->sources)));
  const auto finish = [spec = spec_]() -> absl::StatusOr<StagedSourcesRef> {
    RDMAD_RETURN_IF_ERROR(BringHome(spec->sources));
    return std::make_shared<const StagedSources>(std::move(spec->sources));
  };
  Offload(Work::kGpu, finish, std::move(done_));
}

}  // namespace rdmad::pull
