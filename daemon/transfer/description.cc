#include "daemon/transfer/description.h"

#include <utility>

#include "daemon/store/documents.h"

namespace rdmad {

v1::VersionInfo Summarise(const ModelKey& model, const wire::Version& version,
                          const Members& members) {
  v1::VersionInfo info;
  info.set_model(model.model);
  info.set_run(version.run());
  info.set_version(version.number());
  info.set_tensors(version.tensors());
  info.set_bytes(version.bytes());
  info.set_world_size(version.parts_size());
  for (const wire::Process& holder : version.holders()) {
    if (!members.IsGone(holder)) info.add_nodes(holder.node());
  }
  return info;
}

Description::Description(const NodeContext& context, const VersionQuery& query,
                         Reply<v1::DescribeResponse> done)
    : Activity(context.scheduler.mailbox()),
      context_(context),
      subject_(query.Describe()),
      done_(std::move(done)),
      search_(context, query, IfOk<FoundVersion>([this](FoundVersion found) {
                found_ = std::move(found);
                ListContents();
              })),
      deadline_(After(query.timeout, [this, timeout = query.timeout] {
        OnError(DeadlineExceeded("timed out after %s: %s", FormatSeconds(timeout),
                                 search_.DescribeWait()));
      })) {}

void Description::ListContents() {
  *response_.mutable_info() = Summarise(found_.model, found_.version, *found_.members);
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
  const wire::Process& holder = found_.HolderOf(0);
  const wire::Member* member = found_.members->Find(holder);
  const bool remote = member != nullptr && !context_.IsSelf(holder);
  context_.documents.Send(
      &Documents::Get, response_.metadata(), remote ? member->address() : "",
      Then<DocumentRef>(
          [this, holder, gone = member == nullptr](const absl::StatusOr<DocumentRef>& got) {
            if (got.ok()) return done_(response_);
            OnError(gone ? found_.Lost(holder)
                         : WithContext(got.status(),
                                       "getting its metadata from node " + Quote(holder.node())));
          }));
}

void Description::OnError(const absl::Status& error) {
  done_(WithContext(error, "cannot get " + subject_));
}

}  // namespace rdmad
