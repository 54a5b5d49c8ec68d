#include "daemon/pull/describe_job.h"

#include <utility>

#include "daemon/base/log.h"
#include "daemon/catalog/summary.h"
#include "daemon/plan/documents.h"

namespace rdmad::pull {

DescribeJob::DescribeJob(const Dependencies& deps, const VersionQuery& query,
                         Reply<v1::DescribeResponse> done)
    : Activity(deps.pull_service.mailbox()),
      deps_(deps),
      subject_(query.Describe()),
      log_subject_(query.DescribeForLog()),
      done_(std::move(done)),
      search_(deps, query, IfOk<FoundVersion>([this](FoundVersion found) {
                found_ = std::move(found);
                ListContents();
              }),
              [this, stops = query.stop_at_warning] {
                v1::DescribeResponse response;
                response.set_warning(search_.warning());
                if (stops) done_(response);
              }),
      deadline_(After(query.timeout, [this] { OnError(search_.TimedOut()); })) {}

void DescribeJob::ListContents() {
  *response_.mutable_info() = catalog::Summarise(found_.model, found_.version, *found_.members);
  response_.set_metadata(found_.version.metadata());
  response_.mutable_passed_over()->Add(found_.passed_over.begin(), found_.passed_over.end());
  Offload(
      Work::kPlanning, [manifest = found_.manifest] { return manifest->ListContents(); },
      IfOk<plan::DocumentRef>([this](const plan::DocumentRef& contents) {
        response_.set_contents(contents->id);
        deps_.documents.Send(
            &plan::Documents::Add, contents,
            IfOk<plan::DocumentRef>([this](const plan::DocumentRef&) { done_(response_); }));
      }));
}

void DescribeJob::OnError(const absl::Status& error) {
  // Logged as a failed pull, since Describe is the first step of every pull that makes its own
  // tensors.
  if (done_.pending()) LogWarning("a client could not get %s: %s", log_subject_, error.message());
  done_(WithContext(error, "cannot get " + subject_));
}

}  // namespace rdmad::pull
