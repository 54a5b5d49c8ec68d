#include "client/pull/staged_memory.h"

#include "common/status.h"

namespace rdmad::pull {

absl::StatusOr<StagedMemory> StagedMemory::Map(const v1::Staged& staged, const Mapper& map) {
  StagedMemory memory;
  // A `size_bytes` of zero means up to the segment's end. The range's first `skipped_bytes` will
  // not be read, so they need no pinning.
  const auto find = [&](uint64_t segment, uint64_t offset_bytes, uint64_t size_bytes,
                        uint64_t skipped_bytes) -> absl::StatusOr<Source> {
    session::MappingRef& mapping = memory.segments[segment];
    if (mapping == nullptr) {
      RDMAD_ASSIGN_OR_RETURN(mapping, map(segment));
    }
    const uint64_t limit = mapping->size_bytes();
    if (offset_bytes > limit || std::max(size_bytes, skipped_bytes) > limit - offset_bytes) {
      return Internal("a source lies outside its segment");
    }
    const uint64_t size = size_bytes == 0 ? limit - offset_bytes : size_bytes;
    return Source{
        {mapping->data() + offset_bytes, size},
        mapping->Reach(offset_bytes + skipped_bytes, size - skipped_bytes, memory.host_staging)};
  };

  std::vector<Source> heads;
  for (const v1::Staged::Source& named : staged.sources()) {
    Source& source = memory.sources.emplace_back();
    if (!named.has_split()) {
      RDMAD_ASSIGN_OR_RETURN(source, find(named.segment(), named.offset(), named.size_bytes(), 0));
      continue;
    }
    const v1::Staged::Split& split = named.split();
    RDMAD_ASSIGN_OR_RETURN(source, find(split.host_segment(), 0, 0, split.gpu_bytes()));
    source.gpu_bytes = split.gpu_bytes();
    source.head = static_cast<uint32_t>(staged.sources_size() + heads.size());
    RDMAD_ASSIGN_OR_RETURN(heads.emplace_back(),
                           find(split.gpu_segment(), 0, split.gpu_bytes(), 0));
  }
  memory.sources.insert(memory.sources.end(), heads.begin(), heads.end());
  return memory;
}

}  // namespace rdmad::pull
