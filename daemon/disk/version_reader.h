#pragma once

#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "daemon/disk/folder.h"
#include "daemon/planner/manifest.h"
#include "daemon/planner/piece.h"

namespace rdmad::disk {

// Reads pieces of a published version. Thread-safe, and all of it blocks.
class VersionReader {
 public:
  // Opens every file that `pieces` need, so that the version's retirement cannot come between.
  // NOT_FOUND if it has been retired already.
  static absl::StatusOr<std::shared_ptr<const VersionReader>> Open(
      const Path& folder, const wire::Version& version, ManifestRef manifest,
      const std::vector<const Piece*>& pieces);

  // Gives `target` the bytes that the holder would have sent, but for padding.
  absl::Status Read(const Piece& piece, std::byte* target) const;

 private:
  struct OpenPart {
    wire::StoredPart record;  // With its shards sorted.
    std::vector<File> files;
  };

  // The rank and the shard under which that one's bytes are stored.
  std::pair<int, uint32_t> FindOwner(int rank, uint32_t shard) const;
  absl::Status OpenRank(const wire::Version& version, int rank);

  Path folder_;
  ManifestRef manifest_;
  std::map<int, OpenPart> parts_;
};

}  // namespace rdmad::disk
