#include "daemon/catalog/follower.h"

#include <utility>

#include "daemon/catalog/catalog.h"

namespace rdmad::catalog {
namespace {

constexpr absl::Duration kFollowAgainPause = absl::Milliseconds(200);

}  // namespace

Follower::Follower(const std::shared_ptr<Mailbox>& owner, ActorRef<Catalog> catalog,
                   std::string topic, bool afresh, std::function<void(TopicNews)> on_news)
    : Activity(owner),
      catalog_(std::move(catalog)),
      topic_(std::move(topic)),
      afresh_(afresh),
      on_news_(std::move(on_news)) {
  Start();
}

void Follower::Start() {
  catalog_.Send(&Catalog::Follow, topic_, afresh_, Callback<TopicNews>(on_news_),
                Then<void>([this](const absl::Status&) {  // The catalog actor restarted.
                  pause_ = After(kFollowAgainPause, [this] { Start(); });
                }));
}

}  // namespace rdmad::catalog
