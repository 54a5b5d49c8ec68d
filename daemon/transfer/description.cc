#include "daemon/transfer/description.h"

#include <utility>

#include "daemon/listing.h"
#include "daemon/log.h"
#include "daemon/store/documents.h"

namespace rdmad {

Description::Description(const NodeContext& context, const VersionQuery& query,
                         Reply<v1::DescribeResponse> done)
    : Activity(context.scheduler.mailbox()),
      context_(context),
      subject_(query.Describe()),
      log_subject_(query.DescribeForLog()),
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
  response_.set_metadata(found_.version.metadata());
  response_.mutable_passed_over()->Add(found_.passed_over.begin(), found_.passed_over.end());
  Offload(
      Work::kPlanning, [manifest = found_.manifest] { return manifest->ListContents(); },
      IfOk<DocumentRef>([this](const DocumentRef& contents) {
        response_.set_contents(contents->id);
        context_.documents.Send(
            &Documents::Add, contents,
            IfOk<DocumentRef>([this](const DocumentRef&) { done_(response_); }));
      }));
}

void Description::OnError(const absl::Status& error) {
  // That is the first step of every pull that makes its own tensors.
  if (done_.pending()) LogWarning("a client could not get %s: %s", log_subject_, error.message());
  done_(WithContext(error, "cannot get " + subject_));
}

}  // namespace rdmad
