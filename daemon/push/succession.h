#pragma once

// A pure function that decides which life of a trainer a push belongs to, and whether it may push
// at all (CURRENT). docs/runs.md lists the outcomes.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "daemon/catalog/view.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::push {

// Who is pushing, and which rank of which version.
struct Claim {
  v1::Trainer trainer;
  uint32_t uid = 0;
  std::string label;  // The run's label, or empty.
  std::optional<uint64_t> version;
  int rank = 0;
  int world_size = 1;
  bool force = false;
};

struct Ruling {
  enum class Kind : uint8_t {
    kJoin,    // `life` is in the record.
    kBegin,   // `life` must be added to the record, fencing the lives in `replaced`.
    kRefuse,  // Refused permanently.
    kDefer,   // Refused for as long as another trainer is connected.
  };

  Kind kind = Kind::kRefuse;
  wire::Life life;
  std::vector<uint64_t> replaced;
  absl::Status refusal;

  // A version whose remaining ranks could now come from either of two jobs. It must be aborted.
  std::optional<wire::Attempt> spoiled;
};

// `fresh_id` is the ID for a new life, if one begins.
Ruling RuleOn(const Claim& claim, const catalog::ModelView& view, uint64_t fresh_id);

}  // namespace rdmad::push
