#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <utility>

namespace rdmad::plan {

// Keeps the most recently used values, up to a total weight, and always at least one. An evicted
// value can still be found for as long as someone else holds a reference to it.
template <typename T>
class LruCache {
 public:
  using Value = std::shared_ptr<const T>;

  explicit LruCache(uint64_t max_weight) : max_weight_(max_weight) {}

  Value Find(const std::string& key) {
    const auto found = entries_.find(key);
    if (found == entries_.end()) return nullptr;
    Value value = found->second.value.lock();
    if (value != nullptr) Touch(found->second, value);
    return value;
  }

  // Returns the value that is now cached, which is an earlier one if the key had one.
  Value Insert(const std::string& key, Value value, uint64_t weight) {
    if (Value earlier = Find(key)) return earlier;
    if (entries_.size() >= sweep_at_) {
      std::erase_if(entries_, [](const auto& entry) { return entry.second.value.expired(); });
      sweep_at_ = (2 * entries_.size()) + 16;
    }
    Touch(entries_[key] = {.value = value, .weight = weight}, value);
    return value;
  }

 private:
  struct Entry;
  using Recent = std::list<std::pair<Entry*, Value>>;
  struct Entry {
    std::weak_ptr<const T> value;
    uint64_t weight = 0;
    bool kept = false;
    typename Recent::iterator position;
  };

  void Touch(Entry& entry, const Value& value) {
    if (entry.kept) Release(entry);
    entry.position = recent_.emplace(recent_.end(), &entry, value);
    entry.kept = true;
    weight_ += entry.weight;
    while (weight_ > max_weight_ && recent_.size() > 1) Release(*recent_.front().first);
  }

  void Release(Entry& entry) {
    recent_.erase(entry.position);
    entry.kept = false;
    weight_ -= entry.weight;
  }

  const uint64_t max_weight_;
  uint64_t weight_ = 0;
  size_t sweep_at_ = 0;
  std::map<std::string, Entry> entries_;
  Recent recent_;  // Least recently used first.
};

}  // namespace rdmad::plan
