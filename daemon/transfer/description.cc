#include "daemon/transfer/description.h"

#include <utility>

#include "daemon/listing.h"
#include "daemon/store/documents.h"

namespace rdmad {

Description::Description(const NodeContext& context, const VersionQuery& query,
                         Reply<v1::DescribeResponse> done)
    : Activity(context.scheduler.mailbox()),
      context_(context),
      subject_(query.Describe()),
      done_(std::move(done)),
      search_(context, query, IfOk<FoundVersion>([this](FoundVersion found) {
                found_ = std::move(found);
                ListContents();
              }),
              [this, stops = query.stop_at_warning] {
                v1::DescribeResponse response;
                response.set_warning(search_.warning());
                if (stops) done_(response);
              }),
      deadline_(After(query.timeout, [this] { OnError(search_.TimedOut()); })) {}

void Description::ListContents() {
  *response_.mutable_info() = Summarise(found_.model, found_.version, *found_.members);
  response_.mutable_passed_over()->Add(found_.passed_over.begin(), found_.passed_over.end());
  Offload(
      Work::kCompute, [manifest = found_.manifest] { return manifest->ListContents(); },
      IfOk<DocumentRef>([this](const DocumentRef& contents) {
        response_.set_contents(contents->id);
        context_.documents.Send(&Documents::Add, contents,
                                IfOk<DocumentRef>([this](const DocumentRef&) { FetchMetadata(); }));
      }));
}

void Description::FetchMetadata() {
  response_.set_metadata(found_.version.metadata());
  if (response_.metadata().empty()) return done_(response_);
  AskForMetadata(found_.MetadataPeer(context_));
}

void Description::AskForMetadata(const Peer& peer) {
  const auto on_answer = [this, peer](const absl::StatusOr<DocumentRef>& got) {
    if (got.ok()) return done_(response_);
    const Peer relay = found_.RelayPeer(context_);
    if (!relay.is_local() && relay != peer) return AskForMetadata(relay);
    const wire::Process& holder = found_.HolderOf(0);
    OnError(
        found_.members->Find(holder) == nullptr
            ? found_.Lost(holder)
            : WithContext(got.status(), "getting its metadata from node " + Quote(holder.node())));
  };
  context_.documents.Send(&Documents::Get, response_.metadata(), peer,
                          Then<DocumentRef>(on_answer));
}

void Description::OnError(const absl::Status& error) {
  done_(WithContext(error, "cannot get " + subject_));
}

}  // namespace rdmad
