#include "daemon/plan/layout_text.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <utility>

#include "common/document_limit.h"
#include "common/status.h"
#include "daemon/base/limits.h"
#include "daemon/plan/layout.h"
#include "daemon/wire/peer.pb.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::plan {
namespace {

using google::protobuf::internal::WireFormatLite;

constexpr int kShardsField = v1::Layout::kShardsFieldNumber;
constexpr int kAliasesField = v1::Layout::kAliasesFieldNumber;
static_assert(kShardsField == wire::PartLayout::kShardsFieldNumber &&
              kAliasesField == wire::PartLayout::kAliasesFieldNumber);

constexpr size_t kSectionBytes = 64 * kKiB;

// Far more than any valid shard takes, so that most invalid shards reach a more specific error.
constexpr size_t kMaxEntryBytes = 1 * kMiB;

// A number that takes one byte on the wire takes eight in memory.
constexpr uint64_t kParsedBytesPerByte = 8;
constexpr uint64_t kParsedBytesPerEntry = 256;

}  // namespace

absl::StatusOr<LayoutText> LayoutText::Measure(absl::string_view bytes) {
  RDMAD_RETURN_IF_ERROR(CheckDocumentSize(bytes.size()));
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(bytes.data()),
                                               static_cast<int>(bytes.size()));
  LayoutText text;
  for (size_t section = 0, position = 0; position < bytes.size();) {
    const uint32_t tag = input.ReadTag();
    if (!WireFormatLite::SkipField(&input, tag)) return MalformedLayout();
    const size_t entry = std::exchange(position, input.CurrentPosition());
    if (position - entry > kMaxEntryBytes) {
      return InvalidArgument(
          "a shard or an alias takes %s to describe; use names of at most %d bytes, and at most %d "
          "dimensions",
          FormatBytes(position - entry), kMaxTensorNameBytes, kMaxDimensions);
    }
    text.shards += WireFormatLite::GetTagFieldNumber(tag) == kShardsField ? 1 : 0;
    text.aliases += WireFormatLite::GetTagFieldNumber(tag) == kAliasesField ? 1 : 0;
    RDMAD_RETURN_IF_ERROR(CheckLayoutSize(std::max(text.shards, text.aliases), 0));
    if (position - section >= kSectionBytes || position == bytes.size()) {
      text.sections.push_back(bytes.substr(section, position - section));
      section = position;
    }
  }
  text.parsed_bytes =
      (kParsedBytesPerEntry * (text.shards + text.aliases)) + (kParsedBytesPerByte * bytes.size());
  return text;
}

}  // namespace rdmad::plan
