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

// Lets readers catch a trainer whose versions retire before news of them can make a round trip.
//
// A retired part is normally let go at once, and only its ID is remembered for a while. Once
// readers have come too late for two versions of a model, that model's parts *linger* after they
// retire, for about twice as long as the readers were late. That ends when readers stop being late.
class RetiredParts {
 public:
  // A part lingers for at most this long, and a reader that comes later has no effect (BOUNDED).
  static constexpr absl::Duration kLongestLinger = absl::Seconds(4);

  // `version` is what the catalog last said of it, if this is rank 0's part. Otherwise null.
  void Add(std::shared_ptr<const Part> part, const wire::Version* version, absl::Time now);

  // For a reader that has come for it. Null unless it lingers.
  std::shared_ptr<const Part> ClaimPart(uint64_t id, absl::Time now);
  // Likewise.
  const wire::Version* ClaimVersion(const ModelKey& model, uint64_t number, absl::Time now);

  // Lets go of it at once. A reader that then comes for it is not counted as late.
  void Forget(uint64_t id) { entries_.erase(id); }
  void Forget(const ModelKey& model);

  // Lets go of what is due. Returns when to call this again, if it must be.
  std::optional<absl::Time> Expire(absl::Time now);

  std::vector<std::shared_ptr<const Part>> ListLingering() const;

 private:
  struct Entry {
    ModelKey model;
    uint64_t number = 0;
    absl::Time retired;

    // These two are null unless it lingers.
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

  std::map<uint64_t, Entry> entries_;        // By the part's ID.
  std::multimap<absl::Time, uint64_t> due_;  // When each stops lingering, and when it is forgotten.
  std::map<ModelKey, Lateness> lateness_;
};

}  // namespace rdmad::parts
