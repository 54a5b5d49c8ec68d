#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "daemon/pull/version_copy.h"

namespace rdmad::pull {

// Finds the copies of a version, so that readers on this node and on others share what is fetched.
// A finished copy is kept until its version retires or its memory is needed.
class CopyCache {
 public:
  struct Idle {
    ModelKey model;
    catalog::VersionId version = {};
    uint64_t segment = 0;
    uint64_t size_bytes = 0;
  };

  // Only one reader at a time lays out a copy of a version, so that the next reader can share its
  // pieces. Waiting readers add a reply here, which wakes them when the Turn is destroyed.
  using Turn = std::shared_ptr<std::vector<Reply<void>>>;

  // `on_change` is called when ListCopies or ListFetches of a model may have changed. It should
  // only post a message.
  explicit CopyCache(std::function<void(const ModelKey&)> on_change)
      : on_change_(std::move(on_change)) {}

  std::vector<VersionCopyRef> Find(catalog::VersionId version) const;
  // The copies of the model's other versions, newest first. Within a version, the copy whose plan
  // has `signature` comes first.
  std::vector<VersionCopyRef> FindBases(const FoundVersion& found, uint64_t signature) const;

  // The signatures of the kept copies that have anything to relay.
  std::map<catalog::VersionId, std::set<uint64_t>> ListCopies(const ModelKey& model) const;

  std::set<catalog::VersionId> ListFetches(const ModelKey& model) const;

  // Null unless some reader has the turn.
  Turn FindTurn(catalog::VersionId version) const;
  Turn TakeTurn(catalog::VersionId version);

  void Add(const VersionCopyRef& copy);

  // Keeps a finished copy after its readers have gone.
  void Keep(const VersionCopy& copy);

  // Drops the copies of retired versions, and returns whether there were any.
  bool OnModelChanged(const catalog::ModelView& view);

  // The homes of the copies that no reader is using, oldest first.
  std::vector<Idle> ListIdle() const;
  void EvictIfIdle(uint64_t segment);

 private:
  struct Entry {
    ModelKey model;
    catalog::VersionId version;
    std::weak_ptr<VersionCopy> copy;
    VersionCopyRef kept;
    bool relayable = false;

    // Safe, since only one actor holds references.
    bool idle() const { return kept.use_count() == 1; }
  };

  const std::function<void(const ModelKey&)> on_change_;
  std::vector<Entry> entries_;  // Oldest first.
  std::map<ModelKey, catalog::ModelRecord> records_;
  std::map<catalog::VersionId, Turn::weak_type> turns_;
};

}  // namespace rdmad::pull
