#pragma once

#include "daemon/actor/actor.h"
#include "daemon/catalog/view.h"
#include "daemon/disk/folder.h"
#include "daemon/node_context.h"

namespace rdmad {

// Gets a version into the store, unless it is there. Every holder must write its parts, even those
// that nobody will read, because a version appears whole or not at all. Any number of nodes may do
// this at once. It ends when this node can see the folder.
class Publication final : public Activity {
 public:
  // NOT_FOUND means that the version has been retired.
  Publication(const NodeContext& context, ModelKey model, wire::Version version, MembersRef members,
              Reply<void> done);

 private:
  void Look();
  void AskHolders();
  void OnAnswers(const std::vector<wire::Response>& answers);
  void OnError(const absl::Status& error) override { done_(error); }

  const NodeContext& context_;
  const ModelKey model_;
  const wire::Version version_;
  const MembersRef members_;
  Reply<void> done_;
  absl::Time all_written_at_ = absl::InfiniteFuture();
  Timer pause_;
};

}  // namespace rdmad
