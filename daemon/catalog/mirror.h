#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "daemon/catalog/entries.h"
#include "daemon/catalog/key_value_store.h"

namespace rdmad::catalog {

// A live local copy of a key-value store's shared keys, and of the topics that this node follows.
// It opens a session, watches the store's changes, keeps this node's leased keys in place, and
// starts over whenever anything goes wrong.
class Mirror final : private Activity {
 public:
  struct Listeners {
    // Gets the keys that changed, and each topic that has been loaded. Also called, perhaps with no
    // keys, when connection() or settled() changes.
    std::function<void(const std::set<std::string>& keys)> on_changed;
    // IsFlushed(key) may have become true, even though the copy has not changed.
    std::function<void(const std::string& key)> on_flushed;
  };

  Mirror(const std::shared_ptr<Mailbox>& owner, std::unique_ptr<KeyValueStore> store,
         Listeners listeners);

  // OK while the copy is live. After an error, the copy keeps its last contents.
  const absl::Status& connection() const { return connection_; }

  // True once other nodes have had time to return to the store as well.
  bool settled() const { return settled_; }

  uint64_t catalog_id() const { return session_.catalog(); }
  uint64_t host_incarnation() const { return session_.host_incarnation(); }
  uint64_t session_id() const { return session_.session(); }

  const Entries& entries() const { return entries_; }
  const std::string* Find(const std::string& key) const;

  // Keeps `key` at `value`, or absent, in this session and in later ones.
  void Maintain(const std::string& key, std::optional<std::string> value);
  const std::string* FindMaintained(const std::string& key) const;

  // Whether the store has the key's maintained value, or has refused it for good. A listener is
  // called in both cases.
  bool IsFlushed(const std::string& key) const;

  // Makes the write unless its key has changed since the copy saw it. Answers, with whether it
  // wrote, once the copy shows the result. If the key is in a topic, the topic must be loaded.
  void CompareAndSwap(wire::Write write, Reply<bool> reply);

  // Sends a write that is based on a scan rather than on the copy, and needs no answer.
  void WriteBlind(wire::Write write);

  // Answers once the copy has every shared key that the store had at the time of the call.
  void CatchUp(Reply<bool> reply);

  // Adds a topic to the copy, or with `afresh` loads it again. Returns a serial for IsLoaded.
  uint64_t Follow(const std::string& topic, bool afresh = false);

  // Only while the copy is live.
  void Unfollow(const std::vector<std::string>& topics);

  // Whether the copy has the whole topic, as of the Follow that returned `serial` or later.
  bool IsLoaded(const std::string& topic, uint64_t serial = 0) const;
  void WhenLoaded(const std::string& topic, Reply<bool> reply);

  // Reads from the store itself. Keys that are far apart may be read at different moments.
  void Scan(const std::string& prefix, Reply<Entries> reply);

 private:
  using Values = std::vector<std::pair<std::string, std::optional<std::string>>>;

  struct Waiter {
    bool answer = true;
    Reply<bool> reply;
  };
  // A compare-and-swap in a topic, waiting for the copy to show its key at a revision other than
  // `revision`.
  struct Swap {
    uint64_t revision = 0;
    Waiter waiter;
  };
  struct Topic {
    uint64_t since = 0;   // The serial of the topic's first Follow in this session.
    uint64_t loaded = 0;  // The serial of the last Follow that the store has answered.
    std::vector<Reply<bool>> waiters;
  };

  void OnError(const absl::Status& error) override;
  void Open();
  void OnOpened(const wire::SessionOpened& opened);
  void Watch();
  void OnChanges(const wire::Changes& page);
  void Take(const wire::Changes::Change& change);
  void GoLive();
  void AnswerWaiters(const std::set<std::string>& changed);
  void Flush(const std::string& key);
  void WriteNext(const std::string& queue);
  void OnFlushed(const std::string& queue, const Values& values, const absl::Status& result);
  void AnswerAt(uint64_t revision, Waiter waiter);
  void AskToFollow(const std::vector<std::string>& topics, bool stop);
  void ScanFrom(wire::Scan request, Entries found, Reply<Entries> reply);
  uint64_t RevisionOf(const std::string& key) const;

  const std::unique_ptr<KeyValueStore> store_;
  const Listeners listeners_;
  absl::Status connection_ = absl::UnavailableError("still connecting");
  wire::SessionOpened session_;
  bool is_open_ = false;
  bool settled_ = false;
  absl::Time settles_at_;
  Timer timer_;

  Entries entries_;
  uint64_t revision_ = 0;
  std::set<std::string> changed_;  // Held back from the listener until the copy is consistent.
  std::multimap<uint64_t, Waiter> waiters_;
  std::map<std::string, Swap> swaps_;

  std::map<std::string, Topic> topics_;
  uint64_t follow_serial_ = 0;
  std::set<std::string> loading_;  // The topics that must be loaded before the copy goes live.

  std::map<std::string, std::optional<std::string>> maintained_;
  std::set<std::string> being_written_;  // Includes keys that are queued.

  // The keys that wait behind a write in progress. There is a queue for each topic, and for each
  // shared key.
  std::map<std::string, std::deque<std::string>> queued_;
  size_t most_keys_in_write_ = 32;
  std::set<std::string> refused_;  // Keys whose current value is too large for the store.
};

}  // namespace rdmad::catalog
