#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "daemon/actor/actor.h"

namespace rdmad::catalog {

class Catalog;

// What has changed in a topic.
struct TopicNews {
  bool whole = false;  // The topic has these keys and no others.

  // By what follows the topic in the key. A key that was deleted has no value.
  std::map<std::string, std::optional<std::string>> values;
};

// Tells an actor of a topic for as long as it lives: first the whole, then only what changes. The
// whole may come again at any time. Nothing comes while the catalog is out of reach.
class Follower final : private Activity {
 public:
  // With `afresh`, the first news has all that was written before now. Otherwise it may lag a
  // little.
  Follower(const std::shared_ptr<Mailbox>& owner, ActorRef<Catalog> catalog, std::string topic,
           bool afresh, std::function<void(TopicNews)> on_news);

 private:
  void Start();

  const ActorRef<Catalog> catalog_;
  const std::string topic_;
  const bool afresh_;
  const std::function<void(TopicNews)> on_news_;
  Timer pause_;
};

}  // namespace rdmad::catalog
