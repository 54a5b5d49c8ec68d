#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "daemon/wire/peer.pb.h"
#include "transports/finding.h"

namespace rdmad::fabric {

// What some peers, the witnesses, found when they called this node back at one or more addresses.
class Testimony {
 public:
  void Add(const wire::CalledBack& answer) { answers_[answer.node()] = answer; }

  // No witness could be asked.
  bool empty() const { return answers_.empty(); }

  // The address that most witnesses reached. Ties go to the earliest in `preferred`.
  std::string Best(std::vector<std::string> preferred) const;

  // A finding that names the witnesses which did not reach `address`, if there are any.
  std::optional<Finding> Complaint(const std::string& address) const;

  // Whether so many witnesses failed that the fault is this node's, and not a witness's.
  bool Condemns(const std::string& address) const;

 private:
  size_t CountReaching(const std::string& address) const;

  std::map<std::string, wire::CalledBack> answers_;  // By witness.
};

// Whether only this machine can reach HOST:PORT.
bool IsLoopbackAddress(const std::string& address);

}  // namespace rdmad::fabric
