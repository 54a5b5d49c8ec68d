#include "client/session/inquiries.h"

#include <algorithm>
#include <utility>

#include "client/process/interruption.h"
#include "client/session/contents.h"
#include "common/clock.h"

namespace rdmad::session {
namespace {

// The timeout of calls that take none from the caller, but may have to wait for the catalog.
constexpr absl::Duration kCatalogPatience = absl::Seconds(30);

template <typename Response>
absl::StatusOr<Response> AskDaemon(ClientState& client, const google::protobuf::Message& request,
                                   absl::Duration wait = kCatalogPatience) {
  RDMAD_ASSIGN_OR_RETURN(const auto connection, client.LiveConnection(wait));
  return connection->CallInterruptibly<Response>(request, wait);
}

// Makes a call that waits for a version. If the daemon has a warning, reports it at once and then
// waits for the rest of `timeout`.
template <typename Response, typename Request>
absl::StatusOr<Response> AwaitVersion(Connection& connection, Request request,
                                      absl::Duration timeout) {
  const absl::Time deadline = MonotonicNow() + timeout;
  request.mutable_query()->set_stop_at_warning(true);
  RDMAD_ASSIGN_OR_RETURN(Response first, connection.CallInterruptibly<Response>(request, timeout));
  if (first.warning().empty()) return first;
  process::Warn(first.warning());
  RDMAD_RETURN_IF_ERROR(process::CheckNotInterrupted());
  const absl::Duration left = std::max(deadline - MonotonicNow(), absl::Milliseconds(100));
  request.mutable_query()->set_stop_at_warning(false);
  request.mutable_query()->set_timeout_seconds(absl::ToDoubleSeconds(left));
  return connection.CallInterruptibly<Response>(request, left);
}

}  // namespace

absl::StatusOr<v1::VersionQuery> MakeQuery(const ModelHistory& model, const PullOptions& options) {
  v1::VersionQuery query;
  *query.mutable_name() = model.name();
  *query.mutable_history() = model.AsReader();
  if (options.version) query.set_version(*options.version);
  RDMAD_ASSIGN_OR_RETURN(const std::optional<std::string> run, ChooseRun(options.run));
  if (run) query.set_run(*run);
  query.set_observer(options.observer);
  query.set_timeout_seconds(absl::ToDoubleSeconds(options.timeout));
  return query;
}

absl::StatusOr<VersionContents> Describe(ClientState& client, const std::string& model,
                                         const PullOptions& options) {
  v1::DescribeRequest request;
  RDMAD_ASSIGN_OR_RETURN(const auto history, client.HistoryOf(model));
  RDMAD_ASSIGN_OR_RETURN(*request.mutable_query(), MakeQuery(*history, options));
  RDMAD_ASSIGN_OR_RETURN(const auto connection, client.LiveConnection(options.timeout));
  RDMAD_ASSIGN_OR_RETURN(const auto described,
                         AwaitVersion<v1::DescribeResponse>(*connection, request, options.timeout));

  v1::Contents listed;
  v1::Metadata metadata;
  RDMAD_RETURN_IF_ERROR(connection->Download(described.contents(), listed));
  if (!described.metadata().empty())
    RDMAD_RETURN_IF_ERROR(connection->Download(described.metadata(), metadata));

  RDMAD_ASSIGN_OR_RETURN(VersionContents contents, ReadContents(listed));
  contents.version = described.info().version();
  contents.run = described.info().run();
  contents.passed_over.assign(described.passed_over().begin(), described.passed_over().end());
  for (const v1::Metadata::Entry& entry : metadata.entries())
    contents.metadata[entry.key()] = entry.value();
  return contents;
}

absl::StatusOr<Pinned> PinVersion(ClientState& client, const std::string& model,
                                  const PullOptions& options) {
  v1::PinRequest request;
  RDMAD_ASSIGN_OR_RETURN(const auto history, client.HistoryOf(model));
  RDMAD_ASSIGN_OR_RETURN(*request.mutable_query(), MakeQuery(*history, options));
  RDMAD_ASSIGN_OR_RETURN(auto connection, client.LiveConnection(options.timeout));
  request.set_session(connection->session());
  RDMAD_ASSIGN_OR_RETURN(auto pin,
                         AwaitVersion<v1::PinResponse>(*connection, request, options.timeout));
  history->OnPinned(pin);
  return Pinned{std::move(connection), std::move(pin)};
}

absl::StatusOr<std::vector<VersionInfo>> ListVersions(ClientState& client,
                                                      const std::string& model) {
  const std::string& name_space = client.options().name_space;
  v1::ListVersionsRequest request;
  RDMAD_ASSIGN_OR_RETURN(*request.mutable_name(),
                         model.empty() ? NameNamespace(name_space) : NameModel(name_space, model));
  RDMAD_ASSIGN_OR_RETURN(const auto listed, AskDaemon<v1::ListVersionsResponse>(client, request));
  std::vector<VersionInfo> versions;
  for (const v1::VersionInfo& info : listed.versions()) {
    versions.push_back({.model = info.model(),
                        .version = info.version(),
                        .run = info.run(),
                        .bytes = info.bytes(),
                        .fetching = {info.fetching().begin(), info.fetching().end()},
                        .age_seconds = info.age_seconds(),
                        .pinned = info.pinned()});
  }
  return versions;
}

absl::StatusOr<std::vector<ReaderInfo>> ListReaders(ClientState& client, const std::string& model) {
  v1::ListReadersRequest request;
  RDMAD_ASSIGN_OR_RETURN(*request.mutable_name(), NameModel(client.options().name_space, model));
  RDMAD_ASSIGN_OR_RETURN(const auto listed, AskDaemon<v1::ListReadersResponse>(client, request));
  std::vector<ReaderInfo> readers;
  for (const v1::VersionInfo::Reader& reader : listed.readers()) {
    readers.push_back(
        {.node = reader.node(),
         .client = reader.client(),
         .group = reader.group(),
         .rank = reader.rank(),
         .run = reader.run(),
         .version = reader.has_version() ? std::optional(reader.version()) : std::nullopt,
         .age_seconds = reader.age_seconds()});
  }
  return readers;
}

absl::Status WaitInstalled(ClientState& client, const std::string& model, uint64_t version,
                           const WaitInstalledOptions& options) {
  v1::WaitInstalledRequest request;
  RDMAD_ASSIGN_OR_RETURN(const auto history, client.HistoryOf(model));
  *request.mutable_name() = history->name();
  *request.mutable_trainer() = history->AsTrainer();
  request.set_version(version);
  RDMAD_ASSIGN_OR_RETURN(const std::optional<std::string> run, ChooseRun(options.run));
  if (run) request.set_run(*run);
  for (const std::string& group : options.groups) {
    RDMAD_RETURN_IF_ERROR(tensors::CheckUtf8("group name", group));
    request.add_groups(group);
  }
  request.set_count(options.count);
  request.set_timeout_seconds(absl::ToDoubleSeconds(options.timeout));
  return AskDaemon<v1::WaitInstalledResponse>(client, request, options.timeout).status();
}

absl::Status Remove(ClientState& client, const std::string& model,
                    std::optional<uint64_t> version) {
  v1::RemoveRequest request;
  RDMAD_ASSIGN_OR_RETURN(*request.mutable_name(), NameModel(client.options().name_space, model));
  if (version) request.set_version(*version);
  return AskDaemon<v1::RemoveResponse>(client, request).status();
}

}  // namespace rdmad::session
