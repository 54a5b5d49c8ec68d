#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "daemon/catalog/key_value_store.h"

namespace rdmad::catalog {

// A live local copy of a key-value store. It opens a session, follows the store's changes, keeps
// this node's leased keys in place, and starts over whenever anything goes wrong.
class Mirror final : private Activity {
 public:
  // Gets the keys that changed. Also called, perhaps with none, when the state below changes.
  using Listener = std::function<void(const std::set<std::string>& keys)>;

  Mirror(const std::shared_ptr<Mailbox>& owner, std::unique_ptr<KeyValueStore> store,
         Listener listener);

  // OK while the copy is live. Otherwise it is as it last was.
  const absl::Status& connection() const { return connection_; }

  // True once other nodes have had time to return to the store as well.
  bool settled() const { return settled_; }

  uint64_t catalog_id() const { return session_.catalog(); }
  uint64_t host_incarnation() const { return session_.host_incarnation(); }
  uint64_t session_id() const { return session_.session(); }

  const std::string* Find(const std::string& key) const;

  // Keeps `key` at `value`, or absent, in this session and in later ones.
  void Maintain(const std::string& key, std::optional<std::string> value);

  // Whether the store has that value, or will never take it. The listener hears of either.
  bool IsFlushed(const std::string& key) const;

  // Writes, or deletes, unless the key has changed since the copy saw it. Answers, with whether it
  // wrote, once the copy shows the result.
  void CompareAndSwap(const std::string& key, std::optional<std::string> value, bool leased,
                      Reply<bool> reply);

  // Answers once the copy has everything that the store had at the time of the call.
  void CatchUp(Reply<bool> reply);

 private:
  struct Entry {
    std::string value;
    uint64_t revision = 0;
  };
  struct Waiter {
    bool answer = true;
    Reply<bool> reply;
  };

  void OnError(const absl::Status& error) override;
  void Open();
  void OnOpened(const wire::SessionOpened& opened);
  void Watch();
  void OnChanges(const wire::Changes& page);
  void GoLive();
  void Flush(const std::string& key);
  void OnFlushed(const std::string& key, const std::optional<std::string>& value,
                 const absl::Status& result);
  void AnswerAt(uint64_t revision, Waiter waiter);

  const std::unique_ptr<KeyValueStore> store_;
  const Listener listener_;
  absl::Status connection_ = absl::UnavailableError("still connecting");
  wire::SessionOpened session_;
  bool settled_ = false;
  absl::Time settles_at_;
  Timer timer_;

  std::map<std::string, Entry> entries_;
  uint64_t revision_ = 0;
  std::set<std::string> changed_;  // Not told to the listener until the copy is whole again.
  std::multimap<uint64_t, Waiter> waiters_;

  std::map<std::string, std::optional<std::string>> maintained_;
  std::set<std::string> being_written_;
  std::set<std::string> refused_;  // Those whose present value is too large for the store.
};

}  // namespace rdmad::catalog
