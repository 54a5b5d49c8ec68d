#include "daemon/catalog/topics.h"

#include <utility>

#include "daemon/catalog/keys.h"

namespace rdmad::catalog {

void Topics::Add(const std::string& topic, bool afresh, std::function<void(TopicNews)> tell,
                 Reply<void> ended) {
  Listener listener = {std::move(tell), std::move(ended), mirror_.Follow(topic, afresh)};
  TellWhole(topic, listener);
  Topic& followed = topics_[topic];
  followed.wanted = true;
  followed.listeners.push_back(std::move(listener));
}

void Topics::OnMirrorChanged(const std::set<std::string>& keys) {
  std::map<std::string, TopicNews> changes;
  for (const std::string& key : keys) {
    const std::string topic = TopicOf(key);
    if (!topics_.contains(topic)) continue;
    const std::string* value = mirror_.Find(key);
    changes[topic].values[key.substr(topic.size())] =
        value == nullptr ? std::nullopt : std::optional(*value);
  }
  for (const auto& [topic, news] : changes) {
    std::vector<Listener>& listeners = topics_.at(topic).listeners;
    std::erase_if(listeners, [](const Listener& listener) { return listener.ended.abandoned(); });
    for (Listener& listener : listeners) {
      if (keys.contains(topic)) listener.has_whole = false;
      listener.has_whole ? listener.tell(news) : TellWhole(topic, listener);
    }
  }
}

std::vector<std::string> Topics::TakeIdle() {
  std::vector<std::string> idle;
  for (auto& [name, topic] : topics_) {
    std::erase_if(topic.listeners, [](const Listener& of) { return of.ended.abandoned(); });
    if (!std::exchange(topic.wanted, false) && topic.listeners.empty()) idle.push_back(name);
  }
  for (const std::string& name : idle) topics_.erase(name);
  return idle;
}

void Topics::TellWhole(const std::string& topic, Listener& listener) const {
  if (!mirror_.IsLoaded(topic, listener.serial)) return;
  TopicNews news = {.whole = true};
  for (const auto& [key, entry] : Under(mirror_.entries(), topic)) {
    news.values[key.substr(topic.size())] = entry.value;
  }
  listener.has_whole = true;
  listener.tell(std::move(news));
}

}  // namespace rdmad::catalog
