#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "daemon/actor/actor.h"
#include "daemon/catalog/dependencies.h"
#include "daemon/catalog/view.h"

namespace rdmad::catalog {

// A holder that is missing from the catalog may have lost only that. This finds out, by calling it
// where its version's record says, and goes on calling for as long as it answers and is of use.
class Strays final : public Activity {
 public:
  // `on_change` gets the model whose rosters, or strays, have changed.
  // `members` is kept up to date by the caller.
  Strays(const Dependencies& deps, const MembersRef& members,
         std::function<void(const ModelKey&)> on_change);

  // Answers once each of the version's holders is listed, or is a stray, or has not answered.
  void Seek(const ModelKey& model, const wire::Version& version, Reply<void> reply);

  std::map<std::string, wire::Member> List() const;

  // Adds the rosters that the catalog dropped with their nodes' leases.
  void AddRosters(const ModelKey& model, RostersRef& rosters) const;

 private:
  enum class State : uint8_t { kCalling, kAnswers, kSilent };

  // One holder, as seen through one of its models.
  struct Contact {
    wire::Member member;
    State state = State::kCalling;
    std::shared_ptr<const wire::Roster> roster;  // Null if it has none.
    absl::Time wanted_until;
    std::vector<Reply<bool>> waiters;
    Timer next;
  };
  using Key = std::pair<ModelKey, uint64_t>;  // With the holder's incarnation.

  void Call(const Key& key);
  void OnAnswer(const Key& key, const absl::StatusOr<wire::Response>& response);

  const Dependencies& deps_;
  const MembersRef& members_;
  const std::function<void(const ModelKey&)> on_change_;
  std::map<Key, Contact> contacts_;
};

}  // namespace rdmad::catalog
