#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "daemon/transfer/staging.h"

namespace rdmad {

// Finds the stagings of a version, so that readers on one node share what is fetched. A finished
// one is kept until its version retires or its memory is needed.
class StagingCache {
 public:
  std::vector<StagingRef> Find(VersionId version) const;
  void Add(const FoundVersion& found, const StagingRef& staging);

  // Keeps a finished staging beyond its readers.
  void Keep(const Staging& staging);

  // Lets go of what has been retired, and returns whether there was any.
  bool OnModelChanged(const ModelView& view);

  // The IDs and sizes of the segments that no reader is using, oldest first: on that GPU, or on
  // the host if it is empty, or anywhere.
  std::vector<std::pair<uint64_t, uint64_t>> ListIdle(const std::optional<std::string>& gpu) const;
  void EvictIfIdle(uint64_t segment);

 private:
  struct Entry {
    ModelKey model;
    VersionId version;
    std::weak_ptr<Staging> staging;
    StagingRef kept;

    bool idle() const { return kept.use_count() == 1; }  // Only one actor holds references.
  };

  std::vector<Entry> entries_;  // Oldest first.
  std::map<ModelKey, ModelRecord> records_;
};

}  // namespace rdmad
