#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "daemon/base/model_key.h"
#include "daemon/memory/quota.h"
#include "daemon/metrics/status_report.h"

namespace rdmad::memory {

// Counts the host memory of each namespace and model against --memory-quota.
class Quotas {
 public:
  struct Limit {
    ModelKey scope;  // With no model, a namespace. With no namespace either, the node.
    uint64_t bytes = 0;
    uint64_t room_bytes = 0;

    bool Covers(const ModelKey& model) const;
    std::string Describe() const;  // "the 8.00 GiB quota of namespace 'team-a'"
  };

  explicit Quotas(std::vector<Quota> rules) : rules_(std::move(rules)) {}

  // The model's limit and then its namespace's, leaving out any that is not set.
  std::vector<Limit> LimitsOf(const ModelKey& model) const;

  void Charge(const ModelKey& model, uint64_t size_bytes);
  void Refund(const ModelKey& model, uint64_t size_bytes);

  void Report(metrics::StatusReport& report) const;

 private:
  const Quota* FindRule(const ModelKey& scope) const;

  const std::vector<Quota> rules_;
  std::map<ModelKey, uint64_t> used_bytes_;  // By scope.
};

}  // namespace rdmad::memory
