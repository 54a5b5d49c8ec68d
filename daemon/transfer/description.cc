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

void AddHoldings(const ModelView& view, VersionId version, v1::VersionInfo& info) {
  for (const Relay& relay : ListRelays(view, version)) info.add_relays(relay.process.node());
  for (const auto& [node, holding] : *view.holdings) {
    if (view.members->IsGone(holding->node())) continue;
    if (std::ranges::count(holding->fetching(), static_cast<uint64_t>(version)) > 0)
      info.add_fetching(node);
    for (const wire::Holding::Reader& listed : holding->readers()) {
      if (VersionId{listed.version_id()} != version) continue;
      v1::VersionInfo::Reader& reader = *info.add_readers();
      reader.set_node(node);
      reader.set_client(listed.client());
      reader.set_group(listed.group());
      reader.set_rank(listed.rank());
      reader.set_connected(listed.connected());
    }
  }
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
  AskForMetadata(found_.MetadataAddress(context_));
}

void Description::AskForMetadata(const std::string& address) {
  const auto on_answer = [this, address](const absl::StatusOr<DocumentRef>& got) {
    if (got.ok()) return done_(response_);
    const std::string relay = found_.RelayAddress(context_);
    if (!relay.empty() && relay != address) return AskForMetadata(relay);
    const wire::Process& holder = found_.HolderOf(0);
    OnError(
        found_.members->Find(holder) == nullptr
            ? found_.Lost(holder)
            : WithContext(got.status(), "getting its metadata from node " + Quote(holder.node())));
  };
  context_.documents.Send(&Documents::Get, response_.metadata(), address,
                          Then<DocumentRef>(on_answer));
}

void Description::OnError(const absl::Status& error) {
  done_(WithContext(error, "cannot get " + subject_));
}

}  // namespace rdmad
