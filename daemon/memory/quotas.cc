#include "daemon/memory/quotas.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "common/units.h"

namespace rdmad::memory {
namespace {

std::array<ModelKey, 2> ScopesOf(const ModelKey& model) {
  return {ModelKey{model.name_space, model.model}, ModelKey{model.name_space}};
}

}  // namespace

bool Quotas::Limit::Covers(const ModelKey& model) const {
  return (scope.name_space.empty() || scope.name_space == model.name_space) &&
         (scope.model.empty() || scope.model == model.model);
}

std::string Quotas::Limit::Describe() const {
  return absl::StrCat(
      "the ", FormatBytes(bytes), " quota of ",
      scope.model.empty() ? "namespace " + Quote(scope.name_space) : "model " + Quote(scope.model));
}

std::vector<Quotas::Limit> Quotas::LimitsOf(const ModelKey& model) const {
  std::vector<Limit> limits;
  for (const ModelKey& scope : ScopesOf(model)) {
    const Quota* rule = FindRule(scope);
    if (rule == nullptr) continue;
    const auto used = used_bytes_.find(scope);
    const uint64_t used_bytes = used == used_bytes_.end() ? 0 : used->second;
    limits.push_back({scope, rule->bytes, rule->bytes - std::min(used_bytes, rule->bytes)});
  }
  return limits;
}

void Quotas::Charge(const ModelKey& model, uint64_t size_bytes) {
  for (const Limit& limit : LimitsOf(model)) used_bytes_[limit.scope] += size_bytes;
}

void Quotas::Refund(const ModelKey& model, uint64_t size_bytes) {
  for (const Limit& limit : LimitsOf(model)) {
    uint64_t& used_bytes = used_bytes_.at(limit.scope);
    used_bytes -= size_bytes;
    if (used_bytes == 0) used_bytes_.erase(limit.scope);
  }
}

void Quotas::Report(metrics::StatusReport& report) const {
  for (const auto& [scope, used_bytes] : used_bytes_) {
    metrics::StatusReport::Quota& quota = *report.add_quotas();
    quota.set_scope(absl::StrCat(scope.name_space, scope.model.empty() ? "" : "/", scope.model));
    quota.set_quota_bytes(FindRule(scope)->bytes);
    quota.set_used_bytes(used_bytes);
  }
}

// An exact name beats "*", first for the namespace and then for the model. Among equals, the later
// rule wins.
const Quota* Quotas::FindRule(const ModelKey& scope) const {
  const auto stars = [](const Quota& rule) {
    return std::pair(rule.name_space == "*", rule.model == "*");
  };
  const Quota* best = nullptr;
  for (const Quota& rule : rules_) {
    const bool applies = (rule.name_space == "*" || rule.name_space == scope.name_space) &&
                         (rule.model == "*" ? !scope.model.empty() : rule.model == scope.model);
    if (applies && (best == nullptr || stars(rule) <= stars(*best))) best = &rule;
  }
  return best;
}

}  // namespace rdmad::memory
