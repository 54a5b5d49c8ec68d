#include "rdmad/client.h"

#include <cstdio>
#include <utility>

#include "client/client_state.h"
#include "client/contents.h"
#include "client/follower.h"
#include "client/streamed_push.h"
#include "client/verification.h"
#include "common/text.h"

namespace rdmad {
namespace {

using internal::Connection;
using internal::Wants;

constexpr absl::Duration kCatalogPatience = absl::Seconds(30);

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

  RDMAD_ASSIGN_OR_RETURN(VersionContents contents, internal::ReadContents(listed));
  contents.version = described.info().version();
  contents.run = described.info().run();
  for (const v1::Metadata::Entry& entry : metadata.entries())
    contents.metadata[entry.key()] = entry.value();
  return contents;
}

using Into = std::shared_ptr<const internal::ShardSet>;  // Null asks for everything.

absl::StatusOr<std::unique_ptr<internal::StagedPull>> BeginPull(internal::ClientState& state,
                                                                const std::string& model,
                                                                const Into& into,
                                                                const PullOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(const v1::VersionQuery query, MakeQuery(state, model, options));
  RDMAD_ASSIGN_OR_RETURN(Wants wants, Wants::Check(into, options.strict));
  RDMAD_ASSIGN_OR_RETURN(auto connection, state.LiveConnection(options.timeout));
  return internal::StagedPull::Begin(std::move(connection), query,
                                     std::make_shared<Wants>(std::move(wants)), options);
}

absl::StatusOr<std::unique_ptr<internal::Follower>> Follow(
    std::shared_ptr<internal::ClientState> state, const std::string& model, const Into& into,
    const SubscribeOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(Wants wants, Wants::Check(into, options.strict));
  return internal::Follower::Begin(std::move(state), model, std::move(wants), options);
}

}  // namespace

PreparedShards::PreparedShards(std::shared_ptr<const internal::ShardSet> set)
    : set_(std::move(set)) {}

absl::StatusOr<PreparedShards> PreparedShards::Create(absl::Span<const Shard> shards) {
  RDMAD_ASSIGN_OR_RETURN(auto set, internal::ShardSet::Check(shards));
  return PreparedShards(std::move(set));
}

PushHandle::PushHandle(std::shared_ptr<internal::PendingCommit> commit)
    : commit_(std::move(commit)) {}
uint64_t PushHandle::version() const { return commit_->version(); }
const std::string& PushHandle::host_staging() const { return commit_->host_staging(); }
absl::Status PushHandle::WaitCommitted(absl::Duration timeout) const {
  return commit_->Wait(timeout);
}

PushStream::PushStream(std::unique_ptr<internal::StreamedPush> push) : push_(std::move(push)) {}
PushStream::PushStream(PushStream&&) noexcept = default;
PushStream& PushStream::operator=(PushStream&&) noexcept = default;
PushStream::~PushStream() = default;
absl::Status PushStream::Add(absl::Span<const Shard> shards) { return push_->Add(shards); }
absl::StatusOr<bool> PushStream::AddAsAlias(absl::Span<const Shard> shards,
                                            const std::string& target) {
  return push_->AddAsAlias(shards, target);
}
absl::StatusOr<PushHandle> PushStream::Finish() {
  RDMAD_ASSIGN_OR_RETURN(auto commit, push_->Finish());
  return PushHandle(std::move(commit));
}
void PushStream::Abort(absl::string_view reason) { push_->GiveUp(reason); }

Staged::Staged(std::unique_ptr<internal::StagedPull> pull) : pull_(std::move(pull)) {}
Staged::Staged(Staged&&) noexcept = default;
Staged& Staged::operator=(Staged&&) noexcept = default;
Staged::~Staged() = default;
absl::StatusOr<bool> Staged::Ready() { return pull_->Poll(absl::ZeroDuration()); }
absl::Status Staged::Wait() { return pull_->Wait(); }
absl::StatusOr<PullReport> Staged::Install() { return pull_->Install(); }
absl::StatusOr<PullReport> Staged::Install(absl::Span<const Shard> into) {
  return pull_->Install(into);
}
absl::StatusOr<PullReport> Staged::Report() { return pull_->Report(); }
absl::StatusOr<StagedTensors> Staged::List() { return pull_->List(); }
absl::StatusOr<StagedTensors> Staged::Map() { return pull_->Map(); }

Subscription::Subscription(std::unique_ptr<internal::Follower> follower)
    : follower_(std::move(follower)) {}
Subscription::Subscription(Subscription&&) noexcept = default;
Subscription& Subscription::operator=(Subscription&&) noexcept = default;
Subscription::~Subscription() = default;

absl::StatusOr<std::optional<Staged>> Subscription::Poll() {
  RDMAD_ASSIGN_OR_RETURN(auto pull, follower_->Next(absl::ZeroDuration()));
  if (pull == nullptr) return std::nullopt;
  return Staged(std::move(pull));
}

absl::StatusOr<Staged> Subscription::Wait(absl::Duration timeout) {
  RDMAD_ASSIGN_OR_RETURN(auto pull, follower_->Next(timeout));
  if (pull == nullptr) return follower_->TimedOut(timeout);
  return Staged(std::move(pull));
}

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
  RDMAD_ASSIGN_OR_RETURN(const auto prepared, PreparedShards::Create(shards));
  return Push(model, prepared, options);
}

absl::StatusOr<PushHandle> Client::Push(const std::string& model, const PreparedShards& shards,
                                        const PushOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(const v1::ModelName name,
                         internal::NameModel(state_->options().name_space, model));
  RDMAD_ASSIGN_OR_RETURN(const auto connection, state_->ConnectionForPush(options.timeout));
  RDMAD_ASSIGN_OR_RETURN(auto commit,
                         internal::TakeSnapshot(connection, name, *shards.set_, options));
  state_->Track(commit);
  return PushHandle(std::move(commit));
}

absl::StatusOr<PushStream> Client::BeginPush(const std::string& model, const PushOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(v1::ModelName name,
                         internal::NameModel(state_->options().name_space, model));
  RDMAD_ASSIGN_OR_RETURN(auto connection, state_->ConnectionForPush(options.timeout));
  RDMAD_ASSIGN_OR_RETURN(auto push, internal::StreamedPush::Begin(state_, std::move(connection),
                                                                  std::move(name), options));
  return PushStream(std::move(push));
}

absl::StatusOr<Staged> Client::Stage(const std::string& model, absl::Span<const Shard> into,
                                     const PullOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(const auto prepared, PreparedShards::Create(into));
  return Stage(model, prepared, options);
}

absl::StatusOr<Staged> Client::Stage(const std::string& model, const PreparedShards& into,
                                     const PullOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(auto pull, BeginPull(*state_, model, into.set_, options));
  return Staged(std::move(pull));
}

absl::StatusOr<Staged> Client::StageAll(const std::string& model, const PullOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(auto pull, BeginPull(*state_, model, nullptr, options));
  return Staged(std::move(pull));
}

absl::StatusOr<Subscription> Client::Subscribe(const std::string& model,
                                               absl::Span<const Shard> into,
                                               const SubscribeOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(const auto set, internal::ShardSet::Check(into));
  RDMAD_ASSIGN_OR_RETURN(auto follower, Follow(state_, model, set, options));
  return Subscription(std::move(follower));
}

absl::StatusOr<Subscription> Client::SubscribeAll(const std::string& model,
                                                  const SubscribeOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(auto follower, Follow(state_, model, nullptr, options));
  return Subscription(std::move(follower));
}

absl::StatusOr<PullReport> Client::Pull(const std::string& model, absl::Span<const Shard> into,
                                        const PullOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(Staged staged, Stage(model, into, options));
  return staged.Install();
}

absl::StatusOr<PullReport> Client::Pull(const std::string& model, const PreparedShards& into,
                                        const PullOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(Staged staged, Stage(model, into, options));
  return staged.Install();
}

absl::StatusOr<VersionContents> Client::Describe(const std::string& model,
                                                 const PullOptions& options) {
  v1::DescribeRequest request;
  RDMAD_ASSIGN_OR_RETURN(*request.mutable_query(), MakeQuery(*state_, model, options));
  RDMAD_ASSIGN_OR_RETURN(const auto connection, state_->LiveConnection(options.timeout));
  RDMAD_ASSIGN_OR_RETURN(const auto described, connection->CallInterruptibly<v1::DescribeResponse>(
                                                   request, options.timeout));
  return DownloadContents(*connection, described);
}

absl::StatusOr<std::vector<std::string>> Client::Verify(const std::string& model,
                                                        absl::Span<const Shard> shards,
                                                        const PullOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(const v1::VersionQuery query, MakeQuery(*state_, model, options));
  RDMAD_ASSIGN_OR_RETURN(const auto checked, internal::CheckShards(shards));
  RDMAD_ASSIGN_OR_RETURN(const auto connection, state_->LiveConnection(options.timeout));
  return internal::FindDifferences(*connection, query, checked);
}

absl::StatusOr<std::vector<VersionInfo>> Client::ListVersions(const std::string& model) {
  const std::string& name_space = state_->options().name_space;
  v1::ListVersionsRequest request;
  RDMAD_ASSIGN_OR_RETURN(*request.mutable_name(), model.empty()
                                                      ? internal::NameNamespace(name_space)
                                                      : internal::NameModel(name_space, model));
  RDMAD_ASSIGN_OR_RETURN(const auto connection, state_->LiveConnection(kCatalogPatience));
  RDMAD_ASSIGN_OR_RETURN(const auto listed, connection->CallInterruptibly<v1::ListVersionsResponse>(
                                                request, kCatalogPatience));
  std::vector<VersionInfo> versions;
  for (const v1::VersionInfo& info : listed.versions()) {
    versions.push_back({info.model(),
                        info.version(),
                        info.run(),
                        info.bytes(),
                        {info.fetching().begin(), info.fetching().end()}});
  }
  return versions;
}

absl::Status Client::Remove(const std::string& model, std::optional<uint64_t> version) {
  v1::RemoveRequest request;
  RDMAD_ASSIGN_OR_RETURN(*request.mutable_name(),
                         internal::NameModel(state_->options().name_space, model));
  if (version) request.set_version(*version);
  RDMAD_ASSIGN_OR_RETURN(const auto connection, state_->LiveConnection(kCatalogPatience));
  return connection->CallInterruptibly<v1::RemoveResponse>(request, kCatalogPatience).status();
}

absl::Status Client::Close(absl::Duration timeout) {
  return state_ == nullptr ? absl::OkStatus() : state_->Close(timeout);
}

}  // namespace rdmad
