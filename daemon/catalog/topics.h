#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "daemon/catalog/follower.h"
#include "daemon/catalog/mirror.h"

namespace rdmad::catalog {

// The catalog actor's side of this node's Followers: passes the mirror's changes on to them.
class Topics {
 public:
  explicit Topics(Mirror& mirror) : mirror_(mirror) {}

  // `ended` is never answered. The topic is followed until its asker abandons it, and the asker
  // gets an error if this actor restarts.
  void Add(const std::string& topic, bool afresh, std::function<void(TopicNews)> tell,
           Reply<void> ended);

  void OnMirrorChanged(const std::set<std::string>& keys);

  // Forgets and returns the topics that nobody has wanted since the last call. The delay means that
  // a topic which is wanted at every step is not reloaded each time.
  std::vector<std::string> TakeIdle();

 private:
  struct Listener {
    std::function<void(TopicNews)> tell;
    Reply<void> ended;
    uint64_t serial = 0;  // Of the Follow that it waits for.
    bool has_whole = false;
  };
  struct Topic {
    std::vector<Listener> listeners;
    bool wanted = false;
  };

  void TellWhole(const std::string& topic, Listener& listener) const;

  Mirror& mirror_;
  std::map<std::string, Topic> topics_;
};

}  // namespace rdmad::catalog
