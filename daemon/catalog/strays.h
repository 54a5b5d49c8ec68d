#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/catalog/dependencies.h"
#include "daemon/catalog/view.h"

namespace rdmad::catalog {

// A *stray* is a holder that has lost the catalog, but is alive and still answers its peers. This
// class finds strays by calling missing holders at the addresses in a version's record. It keeps
// calling for as long as a stray answers and pulls want it.
class Strays final : public Activity {
 public:
  // `on_change` gets the model whose rosters or strays have changed. The caller keeps `members` up
  // to date.
  Strays(const Dependencies& deps, const MembersRef& members,
         std::function<void(const ModelKey&)> on_change);

  // Answers once each of the version's holders is listed, or is a stray, or has not answered.
  void Seek(const ModelKey& model, const wire::Version& version, Reply<void> reply);

  std::map<std::string, wire::Member> List() const;

  // Adds the strays' rosters, which the catalog dropped when their leases ended.
  void AddRosters(const ModelKey& model, RostersRef& rosters) const;

 private:
  enum class State : uint8_t { kCalling, kAnswers, kSilent };

  // One holder of one model.
  struct Contact {
    wire::Member member;
    State state = State::kCalling;
    std::shared_ptr<const wire::Roster> roster;  // Null if it has none.
    absl::Time wanted_until;
    std::vector<Reply<bool>> waiters;
    Timer next;
  };
  using Key = std::pair<ModelKey, uint64_t>;  // A model, and the holder's incarnation.

  void Call(const Key& key);
  void OnAnswer(const Key& key, const absl::StatusOr<wire::Response>& response);

  const Dependencies& deps_;
  const MembersRef& members_;
  const std::function<void(const ModelKey&)> on_change_;
  std::map<Key, Contact> contacts_;
};

}  // namespace rdmad::catalog
