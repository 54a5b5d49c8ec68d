#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "daemon/catalog/view.h"
#include "daemon/memory/memory.h"
#include "daemon/parts/part.h"
#include "daemon/parts/retired_parts.h"

namespace rdmad::catalog {
class Catalog;
}  // namespace rdmad::catalog

namespace rdmad::memory {
class Memory;
}  // namespace rdmad::memory

namespace rdmad::parts {

// What a reader on this node must know of a part in order to plan.
struct Placement {
  std::string gpu;  // The UUID of the GPU that has the part's extent, if any.
  plan::ArrangementRef arrangement;
};

struct LeaseTerms {
  std::string holder;                       // For people: "pid 4242" or "node 'b'".
  std::string purpose;                      // Taken from the parts, if empty.
  absl::Time due = absl::InfiniteFuture();  // Then reported as overdue, but not ended.
};

// While a lease exists, its parts outlast their version's retirement. They are not evicted either,
// unless the lease is idle.
struct Lease {
  LeaseTerms terms;
  absl::Time since;
  std::vector<PartRef> parts;
};

using LeaseRef = std::shared_ptr<const Lease>;

// A reader that has waited this long for its own memory declares its leases idle.
inline constexpr absl::Duration kIdleAfter = absl::Milliseconds(250);

// Holds this node's parts for as long as the catalog keeps their versions, and leases them out.
class Versions final : public Actor {
 public:
  struct Dependencies {
    ActorRef<Versions> versions;
    ActorRef<catalog::Catalog> catalog;
    ActorRef<memory::Memory> memory;

    std::string node_name;
  };

  explicit Versions(const Dependencies& deps);

  // A part is kept from AddPart until its outcome is known, however long that takes.
  void AddPart(const PartRef& part) { parts_[part->id] = part; }
  void DropPart(uint64_t id) { parts_.erase(id); }
  void MarkCommitted(uint64_t id);

  void OnModelChanged(const catalog::ModelView& view);
  void OnMembersChanged(const catalog::MembersRef& members);

  // Leases all of the parts, in the order given, or fails with NOT_FOUND.
  void Grant(const std::vector<uint64_t>& parts, LeaseTerms terms, Reply<LeaseRef> reply);

  // Declares a lease idle, or in use again if `give_up` is null. If a push needs the memory,
  // `give_up` is called with the reason. It should post a message that ends the lease, if the lease
  // is still idle by then.
  using GiveUp = std::function<void(absl::Status)>;
  void SetIdle(const LeaseRef& lease, const GiveUp& give_up);

  // Answers with that version if it is still kept here, or lingers. Otherwise NOT_FOUND.
  void Recall(const wire::Process& from, const wire::Recall& request, Reply<wire::Response> reply);

  // Returns the parts without a lease, so only for brief use. A part that is not here is null.
  void Peek(const std::vector<uint64_t>& parts, Reply<std::vector<PartRef>> reply);
  // By part ID, for the parts that are on a GPU or arranged.
  void ListPlacements(Reply<std::map<uint64_t, Placement>> reply);

  void ListEvictable(Reply<memory::EvictionCandidates> reply);
  void Report(Reply<metrics::StatusReport> reply);

 private:
  struct Model {
    catalog::ModelView view;
    std::vector<uint64_t> committed;        // This node's parts.
    std::set<catalog::VersionId> retiring;  // Being evicted, but still in the record.
  };
  struct LeaseEntry {
    std::weak_ptr<const Lease> lease;
    GiveUp give_up;  // Null unless it is idle.
  };
  enum class Use : uint8_t { kNone, kIdle, kActive };
  using Uses = std::map<uint64_t, Use>;  // Of each leased part, by ID.

  void DropRetired(Model& model, const wire::Model& before);
  void ExpireRetired();
  void ListRetired(const Uses& uses, memory::EvictionCandidates& candidates) const;
  void ListVersionsOf(const Model& model, const Uses& uses,
                      memory::EvictionCandidates& candidates) const;
  void EndIdleLeases(uint64_t part);
  Uses FindUses() const;
  static Use UseOf(const std::vector<PartRef>& parts, const Uses& uses);
  void Evict(const ModelKey& key, catalog::VersionId id);
  std::vector<PartRef> PartsHere(const wire::Version& version) const;
  std::vector<LeaseRef> LiveLeases() const;

  const Dependencies deps_;
  std::map<uint64_t, PartRef> parts_;
  std::map<ModelKey, Model> models_;
  std::vector<LeaseEntry> leases_;
  RetiredParts retired_;
  Timer retired_timer_;
};

}  // namespace rdmad::parts
