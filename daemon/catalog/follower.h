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

  // Keyed by the part of the key after the topic. A deleted key has no value.
  std::map<std::string, std::optional<std::string>> values;
};

// Reports a topic to an actor until the Follower is destroyed: first all of its keys, then only the
// changes. A full listing may come again at any time. Nothing comes while the catalog is
// unreachable.
class Follower final : private Activity {
 public:
  // With `afresh`, the first listing includes everything written before this call. Otherwise it may
  // lag a little.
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
