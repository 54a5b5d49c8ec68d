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

// Finds the copies of a version, so that readers on this node and on others share what is
// fetched. A finished one is kept until its version retires or its memory is needed.
class CopyCache {
 public:
  struct Idle {
    ModelKey model;
    catalog::VersionId version = {};
    uint64_t segment = 0;
    uint64_t size_bytes = 0;
  };

  // One reader at a time lays out a copy of a version, so that the next finds what it will bring.
  // The others leave a reply here, which is dropped when that reader lets go.
  using Turn = std::shared_ptr<std::vector<Reply<void>>>;

  // `on_change` is called when either list of that model may have changed. It should only post.
  explicit CopyCache(std::function<void(const ModelKey&)> on_change)
      : on_change_(std::move(on_change)) {}

  std::vector<VersionCopyRef> Find(catalog::VersionId version) const;
  // Those of the model's other versions: the newest first, and of one version, that of this plan.
  std::vector<VersionCopyRef> FindBases(const FoundVersion& found, uint64_t signature) const;

  // The signatures of the kept copies that have anything to relay.
  std::map<catalog::VersionId, std::set<uint64_t>> ListCopies(const ModelKey& model) const;

  std::set<catalog::VersionId> ListFetches(const ModelKey& model) const;

  // Null unless some reader has it.
  Turn FindTurn(catalog::VersionId version) const;
  Turn TakeTurn(catalog::VersionId version);

  void Add(const VersionCopyRef& copy);

  // Keeps a finished copy beyond its readers.
  void Keep(const VersionCopy& copy);

  // Lets go of what has been retired, and returns whether there was any.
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

    bool idle() const { return kept.use_count() == 1; }  // Only one actor holds references.
  };

  const std::function<void(const ModelKey&)> on_change_;
  std::vector<Entry> entries_;  // Oldest first.
  std::map<ModelKey, catalog::ModelRecord> records_;
  std::map<catalog::VersionId, Turn::weak_type> turns_;
};

}  // namespace rdmad::pull
