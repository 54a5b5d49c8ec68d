#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "daemon/base/model_key.h"
#include "daemon/wire/peer.pb.h"

namespace rdmad::parts {

struct Part;

// Lets distant readers catch a fast trainer, whose versions would otherwise retire before the
// readers hear of them and ask.
//
// A retired part is normally freed at once, and only its ID is remembered for a while. Once readers
// have come too late for two versions of a model, that model's parts *linger* after they retire,
// for about twice as long as the readers were late. Lingering stops when readers stop being late.
class RetiredParts {
 public:
  // A part lingers for at most this long, and a reader that comes later has no effect (BOUNDED).
  static constexpr absl::Duration kLongestLinger = absl::Seconds(4);

  // For rank 0's part, `version` is the catalog's last record of the version. Otherwise it is null.
  void Add(std::shared_ptr<const Part> part, const wire::Version* version, absl::Time now);

  // Counts a late reader of the part, and returns the part, or null if it does not linger.
  std::shared_ptr<const Part> ClaimPart(uint64_t id, absl::Time now);
  // As ClaimPart, for the record of a version.
  const wire::Version* ClaimVersion(const ModelKey& model, uint64_t number, absl::Time now);

  // Frees the part at once. A reader that then asks for it is not counted as late.
  void Forget(uint64_t id) { entries_.erase(id); }
  void Forget(const ModelKey& model);

  // Frees what is due. Returns when to call this again, or nothing if there is no need.
  std::optional<absl::Time> Expire(absl::Time now);

  std::vector<std::shared_ptr<const Part>> ListLingering() const;

 private:
  struct Entry {
    ModelKey model;
    uint64_t number = 0;
    absl::Time retired;

    // Both null unless the part lingers.
    std::shared_ptr<const Part> part;
    std::unique_ptr<const wire::Version> version;
  };
  struct Lateness {
    uint64_t first_number = 0;  // Of the first version that a reader was late for.
    bool repeated = false;
    absl::Duration linger;
    absl::Time until;
  };

  void CountLateReader(const Entry& entry, absl::Time now);

  std::map<uint64_t, Entry> entries_;  // By the part's ID.
  // Two entries for a part: when it stops lingering, and when it is forgotten.
  std::multimap<absl::Time, uint64_t> due_;
  std::map<ModelKey, Lateness> lateness_;
};

}  // namespace rdmad::parts
