#include "rdmad/client.h"

#include <cstdio>
#include <utility>

#include "client/client_state.h"
#include "client/snapshot.h"
#include "client/staged_pull.h"
#include "common/text.h"

namespace rdmad {
namespace {

using internal::Connection;

absl::StatusOr<v1::VersionQuery> MakeQuery(const internal::ClientState& state,
                                           const std::string& model, const PullOptions& options) {
  v1::VersionQuery query;
  RDMAD_ASSIGN_OR_RETURN(*query.mutable_name(),
                         internal::NameModel(state.options().name_space, model));
  if (options.version) query.set_version(*options.version);
  if (options.run) {
    RDMAD_RETURN_IF_ERROR(internal::CheckUtf8("run label", *options.run));
    query.set_run(*options.run);
  }
  query.set_timeout_seconds(absl::ToDoubleSeconds(options.timeout));
  return query;
}

absl::StatusOr<VersionContents> DownloadContents(Connection& connection,
                                                 const v1::DescribeResponse& described) {
  v1::Contents listed;
  v1::Metadata metadata;
  RDMAD_RETURN_IF_ERROR(connection.Download(described.contents(), listed));
  if (!described.metadata().empty())
    RDMAD_RETURN_IF_ERROR(connection.Download(described.metadata(), metadata));

  VersionContents contents = {.version = described.info().version(), .run = described.info().run()};
  for (const v1::Tensor& tensor : listed.tensors()) {
    const std::optional<DType> dtype = ParseDType(tensor.dtype());
    if (!dtype) {
      return FailedPrecondition("tensor %s has dtype %s, which this client lacks; upgrade it",
                                Quote(tensor.name()), Quote(tensor.dtype()));
    }
    contents.tensors.push_back(
        {tensor.name(), *dtype, {tensor.shape().begin(), tensor.shape().end()}});
  }
  for (const v1::Alias& alias : listed.aliases()) contents.aliases[alias.name()] = alias.target();
  for (const v1::Metadata::Entry& entry : metadata.entries())
    contents.metadata[entry.key()] = entry.value();
  return contents;
}

}  // namespace

PushHandle::PushHandle(std::shared_ptr<internal::PendingCommit> commit)
    : commit_(std::move(commit)) {}
uint64_t PushHandle::version() const { return commit_->version(); }
absl::Status PushHandle::WaitCommitted(absl::Duration timeout) const {
  return commit_->Wait(timeout);
}

Staged::Staged(std::unique_ptr<internal::StagedPull> pull) : pull_(std::move(pull)) {}
Staged::Staged(Staged&&) noexcept = default;
Staged& Staged::operator=(Staged&&) noexcept = default;
Staged::~Staged() = default;
absl::StatusOr<bool> Staged::Ready() { return pull_->Poll(absl::ZeroDuration()); }
absl::Status Staged::Wait() { return pull_->Wait(); }
absl::StatusOr<PullReport> Staged::Install() { return pull_->Install(); }

absl::StatusOr<Client> Client::Connect(const ConnectOptions& options) {
  ConnectOptions chosen = options;
  chosen.socket = internal::ChooseSocket(options.socket);
  RDMAD_ASSIGN_OR_RETURN(std::shared_ptr<Connection> connection, Connection::Open(chosen.socket));
  return Client(internal::MakeSharedForThisProcess<internal::ClientState>(std::move(chosen),
                                                                          std::move(connection)));
}

Client::Client(std::shared_ptr<internal::ClientState> state) : state_(std::move(state)) {}

Client::Client(Client&&) noexcept = default;

Client& Client::operator=(Client&& other) noexcept {
  const Client replaced(std::exchange(state_, std::exchange(other.state_, nullptr)));
  return *this;
}

Client::~Client() {
  if (const absl::Status closed = Close(); !closed.ok()) {
    absl::FPrintF(stderr, "rdmad: %s\n", Printable(closed.message()));
  }
}

absl::StatusOr<PushHandle> Client::Push(const std::string& model, absl::Span<const Shard> shards,
                                        const PushOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(const v1::ModelName name,
                         internal::NameModel(state_->options().name_space, model));
  RDMAD_ASSIGN_OR_RETURN(const auto checked, internal::CheckShards(shards));
  RDMAD_ASSIGN_OR_RETURN(const auto connection, state_->LiveConnection(options.timeout));
  RDMAD_RETURN_IF_ERROR(
      WithContext(state_->CollectFailure(), "an earlier push failed, so this one was not made"));
  RDMAD_ASSIGN_OR_RETURN(auto commit, internal::TakeSnapshot(connection, name, checked, options));
  state_->Track(commit);
  return PushHandle(std::move(commit));
}

absl::StatusOr<Staged> Client::Stage(const std::string& model, absl::Span<const Shard> into,
                                     const PullOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(const v1::VersionQuery query, MakeQuery(*state_, model, options));
  RDMAD_ASSIGN_OR_RETURN(auto checked, internal::CheckShards(into));
  RDMAD_ASSIGN_OR_RETURN(auto connection, state_->LiveConnection(options.timeout));
  RDMAD_ASSIGN_OR_RETURN(auto pull, internal::StagedPull::Begin(std::move(connection), query,
                                                                std::move(checked), options));
  return Staged(std::move(pull));
}

absl::StatusOr<PullReport> Client::Pull(const std::string& model, absl::Span<const Shard> into,
                                        const PullOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(Staged staged, Stage(model, into, options));
  return staged.Install();
}

absl::StatusOr<VersionContents> Client::Describe(const std::string& model,
                                                 const PullOptions& options) {
  v1::DescribeRequest request;
  RDMAD_ASSIGN_OR_RETURN(*request.mutable_query(), MakeQuery(*state_, model, options));
  RDMAD_ASSIGN_OR_RETURN(const auto connection, state_->LiveConnection(options.timeout));
  RDMAD_ASSIGN_OR_RETURN(const auto described,
                         connection->Call<v1::DescribeResponse>(request, options.timeout));
  return DownloadContents(*connection, described);
}

absl::Status Client::Close(absl::Duration timeout) {
  return state_ == nullptr ? absl::OkStatus() : state_->Close(timeout);
}

}  // namespace rdmad
