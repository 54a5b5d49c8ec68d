#pragma once

#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "daemon/archive/folder.h"
#include "daemon/plan/manifest.h"
#include "daemon/plan/piece.h"

namespace rdmad::archive {

// Reads pieces of a published version. Thread-safe. Every method blocks.
class VersionReader {
 public:
  // Opens every file that `pieces` need up front, so that retiring the version cannot interrupt the
  // reads. NOT_FOUND if it has already been retired.
  static absl::StatusOr<std::shared_ptr<const VersionReader>> Open(
      const disk::Path& folder, const wire::Version& version, plan::ManifestRef manifest,
      const std::vector<const plan::Piece*>& pieces);

  // Writes to `target` the bytes that the holder would have sent, except for padding.
  absl::Status Read(const plan::Piece& piece, std::byte* target) const;

 private:
  struct OpenPart {
    wire::StoredPart record;  // With its shards sorted.
    std::vector<disk::File> files;
  };

  // The rank and shard under which a shard's bytes are stored. Only one replica is.
  std::pair<int, uint32_t> FindOwner(int rank, uint32_t shard) const;
  absl::Status OpenRank(const wire::Version& version, int rank);

  disk::Path folder_;
  plan::ManifestRef manifest_;
  std::map<int, OpenPart> parts_;
};

}  // namespace rdmad::archive
