#include "client/pull/install.h"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "common/status.h"
#include "common/text.h"
#include "kernels/overlap.h"

namespace rdmad::pull {
namespace {

absl::Status CheckWritable(const tensors::LocalShard& shard) {
  for (size_t d = 0; d < shard.strides.size(); ++d) {
    if (shard.strides[d] == 0 && shard.box.extent[d] > 1) {
      return shard.Blame(InvalidArgument(
          "its destination is broadcast along dimension %d; pull into memory of the full size", d));
    }
  }
  return absl::OkStatus();
}

absl::Status Collision(const tensors::LocalShard& a, const tensors::LocalShard& b) {
  return InvalidArgument(
      "tensors %s and %s would be written to the same memory, but differ in this version; untie "
      "the destination, or pull only one of them",
      Quote(a.name), Quote(b.name));
}

// Checks that no two elements that will be written share memory, unless their shards are tied.
absl::Status CheckNoOverlap(const std::vector<tensors::LocalShard>& shards,
                            const std::vector<bool>& missing, const tensors::Ties& ties) {
  std::vector<const tensors::LocalShard*> written;
  std::vector<Footprint> footprints;
  footprints.reserve(shards.size());
  for (int i = 0; std::cmp_less(i, shards.size()); ++i) {
    const tensors::LocalShard& shard = shards[i];
    if (missing[i] || shard.box.Elements() == 0 || ties.contains(i)) continue;
    absl::StatusOr<Footprint> footprint = Footprint::Of(shard.dtype, shard.view());
    if (!footprint.ok()) return shard.Blame(footprint.status());
    footprints.push_back(*std::move(footprint));
    written.push_back(&shard);
  }
  const std::optional<Overlap> overlap = FindOverlap(footprints);
  if (!overlap) return absl::OkStatus();

  const tensors::LocalShard& a = *written[overlap->first];
  const tensors::LocalShard& b = *written[overlap->second];
  const char* verdict = overlap->proved
                            ? "overlap"
                            : "interleave too intricately to rule out an overlap in 2^24 steps";
  if (&a == &b) {
    return a.Blame(InvalidArgument(
        "with strides %s, the elements of its destination %s; give each memory of its own",
        FormatShape(a.strides), verdict));
  }
  return InvalidArgument(
      "the destinations of tensors %s and %s %s, and the same memory cannot hold both; give each "
      "its own, or pull only one of them",
      Quote(a.name), Quote(b.name), verdict);
}

// A shard whose name the version lacks may be filled from a name tied to it (`borrowed`). Checks
// that the two still share their memory.
absl::Status CheckStillTied(const v1::InstallPlan& plan,
                            const std::vector<tensors::LocalShard>& shards,
                            const tensors::Ties& ties) {
  if (plan.borrowed().empty()) return absl::OkStatus();
  const std::set<int> borrowed(plan.borrowed().begin(), plan.borrowed().end());
  std::set<int> filled;  // The first shard of each tie that has a member in the version.
  for (const auto& [later, first] : ties) {
    if (!borrowed.contains(later) || !borrowed.contains(first)) filled.insert(first);
  }
  for (int i = 0; std::cmp_less(i, shards.size()); ++i) {
    if (!borrowed.contains(i) || shards[i].box.Elements() == 0) continue;
    if (filled.contains(ties.contains(i) ? ties.at(i) : i)) continue;
    return shards[i].Blame(InvalidArgument(
        "the version lacks it, and it is no longer tied to the tensor that it was staged with; tie "
        "the destination again, or push both names"));
  }
  return absl::OkStatus();
}

// A box of a shard, and the staged memory that it comes from.
struct Origin {
  Box box;
  Box stored;
  std::byte* data;
  tensors::Place place;

  // If the CPU cannot read this origin, downloads `part` of it to `buffer` and points there
  // instead.
  absl::Status BringToHost(DType dtype, const Box& part, std::vector<std::byte>& buffer) {
    if (place.on_host) return absl::OkStatus();
    buffer.resize(ByteCount(dtype, part));
    RDMAD_ASSIGN_OR_RETURN(const CopyOp op,
                           PlanCopy(dtype, part, {data, stored}, {buffer.data(), part}));
    ThreadPool this_thread("", 0);
    RDMAD_RETURN_IF_ERROR(place.gpu->Download({op}, this_thread));
    *this = {part, part, buffer.data()};
    return absl::OkStatus();
  }
};

absl::StatusOr<bool> AreEqual(DType dtype, const Box& common, Origin a, Origin b) {
  std::array<std::vector<std::byte>, 2> buffers;
  RDMAD_RETURN_IF_ERROR(a.BringToHost(dtype, common, buffers[0]));
  RDMAD_RETURN_IF_ERROR(b.BringToHost(dtype, common, buffers[1]));
  const absl::StatusOr<CopyOp> op = PlanCopy(dtype, common, {a.data, a.stored}, {b.data, b.stored});
  return op.ok() && SidesAreEqual(*op);
}

// Compares two staged tensors whose destinations are tied. The trainer may have lost the tie, as
// between pipeline stages or in a gather, so they may share a destination if their bytes are equal.
absl::StatusOr<bool> AreEqual(DType dtype, const std::vector<Origin>& first,
                              const std::vector<Origin>& second) {
  for (const Origin& a : first) {
    for (const Origin& b : second) {
      const std::optional<Box> common = Intersect(a.box, b.box);
      if (!common) continue;
      if (absl::StatusOr<bool> equal = AreEqual(dtype, *common, a, b); !equal.value_or(false))
        return equal;
    }
  }
  return true;
}

}  // namespace

std::vector<bool> FindMissing(const v1::InstallPlan& plan) {
  std::vector<bool> missing(plan.tensors().size());
  for (const uint32_t shard : plan.missing()) {
    if (shard < missing.size()) missing[shard] = true;
  }
  return missing;
}

absl::InlinedVector<Repeat, 1> ListRepeats(const v1::InstallPlan& plan,
                                           const v1::InstallPlan::Copy& copy) {
  const auto is_shard = [&](uint32_t i) { return std::cmp_less(i, plan.tensors_size()); };
  if (!is_shard(copy.shard()) || !is_shard(copy.repeats())) return {};
  if (copy.repeats() > 0 && plan.next_size() != plan.tensors_size()) return {};
  absl::InlinedVector<Repeat, 1> repeats = {{copy.shard(), copy.offset()}};
  while (repeats.size() <= copy.repeats()) {
    const Repeat last = repeats.back();
    repeats.push_back({plan.next(static_cast<int>(last.shard)), last.offset_bytes + copy.stride()});
    if (!is_shard(repeats.back().shard)) return {};
  }
  return repeats;
}

absl::StatusOr<Install> Install::Prepare(const v1::InstallPlan& plan,
                                         const std::vector<Source>& sources,
                                         const std::vector<tensors::LocalShard>& shards) {
  absl::Status malformed = Internal("the daemon's install plan does not fit the request");
  if (std::cmp_not_equal(plan.tensors_size(), shards.size())) return malformed;
  for (const tensors::LocalShard& shard : shards) RDMAD_RETURN_IF_ERROR(CheckWritable(shard));
  const std::vector<bool> missing = FindMissing(plan);
  const tensors::Ties ties = tensors::FindTies(shards, missing);
  RDMAD_RETURN_IF_ERROR(CheckNoOverlap(shards, missing, ties));
  RDMAD_RETURN_IF_ERROR(CheckStillTied(plan, shards, ties));

  Install install;
  for (const auto& [a, b] : ties) {
    if (plan.tensors(a) == plan.tensors(b)) continue;
    install.untied_[a] = b;
    install.untied_boxes_.insert({{a, {}}, {b, {}}});
  }
  for (const auto& [bytes, place, gpu_bytes, head] : sources) {
    install.regions_.push_back({reinterpret_cast<uintptr_t>(bytes.data()), place, gpu_bytes, head});
  }
  std::vector<uint64_t> filled_bytes(shards.size());
  for (const v1::InstallPlan::Copy& copy : plan.copies()) {
    const auto repeats = ListRepeats(plan, copy);
    if (repeats.empty() || copy.source() >= sources.size()) return malformed;
    const Source& named = sources[copy.source()];
    const Box stored = ReadBox(copy.stored());
    const Box box = ReadBox(copy.box());
    for (const auto [target, offset] : repeats) {
      const tensors::LocalShard& shard = shards[target];
      const uint32_t region = offset < named.gpu_bytes ? named.head : copy.source();
      const std::span<std::byte> source = sources[region].bytes;
      const tensors::Place& place = sources[region].place;
      if (!tensors::CanCopy(place, shard.place)) {
        return shard.Blame(
            InvalidArgument("it was staged for another GPU than it is on; stage again"));
      }
      if (!Box::Whole(shard.global_shape).Contains(stored) || offset > source.size() ||
          ByteCount(shard.dtype, stored) > source.size() - offset) {
        return malformed;
      }
      uint64_t& read_bytes = install.regions_[region].read_bytes;
      read_bytes = std::max(read_bytes, offset + ByteCount(shard.dtype, stored));
      absl::StatusOr<CopyOp> op =
          PlanCopy(shard.dtype, box, {source.data() + offset, stored}, shard.view());
      if (!op.ok()) return shard.Blame(op.status());
      filled_bytes[target] += op->TotalBytes();
      const auto index = static_cast<int>(target);
      if (!ties.contains(index)) {
        install.gpu_bytes_ += place.on_host ? 0 : op->TotalBytes();
        install.copies_.Add(*std::move(op), place, shard.place, region);
      }
      if (install.untied_boxes_.contains(index))
        install.untied_boxes_[index].push_back({box, stored, region, offset});
    }
  }
  for (size_t i = 0; i < shards.size(); ++i) {
    if (filled_bytes[i] != (missing[i] ? 0 : shards[i].size_bytes())) return malformed;
  }
  RDMAD_RETURN_IF_ERROR(install.CheckTiesAreEqual(sources, shards));
  return install;
}

bool Install::CanReadFrom(const std::vector<Source>& sources) const {
  return std::ranges::equal(regions_, sources, [](const Region& region, const Source& source) {
    return source.place == region.place && source.gpu_bytes == region.gpu_bytes &&
           source.head == region.head && source.bytes.size() >= region.read_bytes;
  });
}

absl::Status Install::ReadFrom(const std::vector<Source>& sources,
                               const std::vector<tensors::LocalShard>& shards) {
  std::vector<uintptr_t> distances_bytes(sources.size());
  for (size_t i = 0; i < sources.size(); ++i) {
    const auto address = reinterpret_cast<uintptr_t>(sources[i].bytes.data());
    distances_bytes[i] = address - std::exchange(regions_[i].address, address);
  }
  copies_.MoveSources(distances_bytes);
  return CheckTiesAreEqual(sources, shards);
}

absl::Status Install::CheckTiesAreEqual(const std::vector<Source>& sources,
                                        const std::vector<tensors::LocalShard>& shards) const {
  const auto origins_of = [&](int shard) {
    std::vector<Origin> origins;
    for (const auto& [box, stored, source, offset_bytes] : untied_boxes_.at(shard)) {
      origins.push_back(
          {box, stored, sources[source].bytes.data() + offset_bytes, sources[source].place});
    }
    return origins;
  };
  for (const auto& [a, b] : untied_) {
    RDMAD_ASSIGN_OR_RETURN(const bool equal,
                           AreEqual(shards[a].dtype, origins_of(a), origins_of(b)));
    if (!equal) return Collision(shards[b], shards[a]);
  }
  return absl::OkStatus();
}

absl::StatusOr<tensors::Copies> PrepareInstall(const v1::InstallPlan& plan,
                                               const std::vector<Source>& sources,
                                               const std::vector<tensors::LocalShard>& shards) {
  RDMAD_ASSIGN_OR_RETURN(Install install, Install::Prepare(plan, sources, shards));
  return std::move(install).copies();
}

}  // namespace rdmad::pull
