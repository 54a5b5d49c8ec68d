#include "rdmad/client.h"

#include <cstdio>
#include <utility>

#include "client/pull/follower.h"
#include "client/pull/verification.h"
#include "client/push/streamed_push.h"
#include "client/session/client_state.h"
#include "client/session/inquiries.h"
#include "common/text.h"

namespace rdmad {
namespace {

using pull::Wants;
using session::Connection;

using Into = std::shared_ptr<pull::Destination>;  // Null asks for every tensor of the version.

absl::StatusOr<std::unique_ptr<pull::StagedPull>> BeginPull(session::ClientState& state,
                                                            const std::string& model,
                                                            const Into& into,
                                                            const PullOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(auto history, state.HistoryOf(model));
  RDMAD_ASSIGN_OR_RETURN(const v1::VersionQuery query, session::MakeQuery(*history, options));
  RDMAD_ASSIGN_OR_RETURN(Wants wants, Wants::Check(into, options.strict));
  RDMAD_ASSIGN_OR_RETURN(auto connection, state.LiveConnection(options.timeout));
  return pull::StagedPull::Begin(std::move(connection), std::move(history), query,
                                 std::make_shared<Wants>(std::move(wants)), options);
}

absl::StatusOr<std::unique_ptr<pull::Follower>> Follow(std::shared_ptr<session::ClientState> state,
                                                       const std::string& model, const Into& into,
                                                       const SubscribeOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(Wants wants, Wants::Check(into, options.strict));
  return pull::Follower::Begin(std::move(state), model, std::move(wants), options);
}

}  // namespace

PreparedShards::PreparedShards(std::shared_ptr<const tensors::ShardSet> set)
    : set_(std::move(set)), destination_(std::make_shared<pull::Destination>(set_)) {}

absl::StatusOr<PreparedShards> PreparedShards::Create(absl::Span<const Shard> shards) {
  RDMAD_ASSIGN_OR_RETURN(auto set, tensors::ShardSet::Check(shards));
  return PreparedShards(std::move(set));
}

absl::StatusOr<PreparedShards> PreparedShards::Wanting(absl::Span<const Want> wants,
                                                       std::optional<int> cuda_device) {
  RDMAD_ASSIGN_OR_RETURN(auto set, tensors::ShardSet::CheckWants(wants, cuda_device));
  return PreparedShards(std::move(set));
}

PushHandle::PushHandle(std::shared_ptr<session::PendingCommit> commit)
    : commit_(std::move(commit)) {}
uint64_t PushHandle::version() const { return commit_->version(); }
const std::string& PushHandle::run() const { return commit_->run(); }
uint64_t PushHandle::gpu_bytes() const { return commit_->gpu_bytes(); }
bool PushHandle::host_staging_is_planned() const { return commit_->host_staging_is_planned(); }
const std::string& PushHandle::host_staging() const { return commit_->host_staging(); }
absl::Status PushHandle::WaitCommitted(absl::Duration timeout) const {
  return commit_->Wait(timeout);
}

PushStream::PushStream(std::unique_ptr<push::StreamedPush> push) : push_(std::move(push)) {}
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

Window::Window(std::unique_ptr<pull::WindowReader> reader) : reader_(std::move(reader)) {}
Window::Window(Window&&) noexcept = default;
Window& Window::operator=(Window&&) noexcept = default;
Window::~Window() = default;

absl::StatusOr<std::optional<StagedTensors>> Window::Next() { return reader_->Next(); }

Staged::Staged(std::unique_ptr<pull::StagedPull> pull) : pull_(std::move(pull)) {}
Staged::Staged(Staged&&) noexcept = default;
Staged& Staged::operator=(Staged&&) noexcept = default;
Staged::~Staged() = default;
absl::StatusOr<bool> Staged::Ready() { return pull_->Poll(absl::ZeroDuration()); }
absl::Status Staged::Wait() { return pull_->Wait(); }
absl::StatusOr<PullReport> Staged::Report() { return pull_->Report(); }
absl::StatusOr<StagedTensors> Staged::List() { return pull_->List(); }

absl::StatusOr<PullReport> Staged::Install() {
  RDMAD_ASSIGN_OR_RETURN(PullReport report, pull_->Write());
  pull_->ConfirmInstall(/*is_ending=*/false);
  return report;
}

absl::StatusOr<PullReport> Staged::Install(absl::Span<const Shard> into) {
  RDMAD_ASSIGN_OR_RETURN(PullReport report, pull_->Write(into));
  pull_->ConfirmInstall(/*is_ending=*/false);
  return report;
}

absl::StatusOr<StagedTensors> Staged::Map() {
  RDMAD_ASSIGN_OR_RETURN(StagedTensors tensors, pull_->Map());
  pull_->MarkInstalled();
  return tensors;
}

absl::StatusOr<Window> Staged::Read(const WindowOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(auto reader, pull_->Read(options));
  return Window(std::move(reader));
}

Subscription::Subscription(std::unique_ptr<pull::Follower> follower)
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

Pin::Pin(std::unique_ptr<session::Loan> loan, uint64_t version, std::string run)
    : loan_(std::move(loan)), version_(version), run_(std::move(run)) {}
Pin::Pin(Pin&&) noexcept = default;
Pin& Pin::operator=(Pin&&) noexcept = default;
Pin::~Pin() = default;

absl::StatusOr<Client> Client::Connect(const ConnectOptions& options) {
  ConnectOptions chosen = options;
  chosen.socket = session::ChooseSocket(options.socket);
  RDMAD_ASSIGN_OR_RETURN(std::shared_ptr<Connection> connection, Connection::Open(chosen.socket));
  return Client(process::MakeSharedForThisProcess<session::ClientState>(std::move(chosen),
                                                                        std::move(connection)));
}

Client::Client(std::shared_ptr<session::ClientState> state) : state_(std::move(state)) {}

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
  RDMAD_ASSIGN_OR_RETURN(const auto history, state_->HistoryOf(model));
  RDMAD_ASSIGN_OR_RETURN(const auto connection, state_->LiveConnection(options.timeout));
  const push::CutParts cuts(shards.set_->shards);
  RDMAD_ASSIGN_OR_RETURN(auto commit,
                         push::TakeSnapshot(connection, *history, *shards.set_, cuts, options));
  RDMAD_RETURN_IF_ERROR(state_->Track(commit));
  return PushHandle(std::move(commit));
}

absl::StatusOr<PushStream> Client::BeginPush(const std::string& model, const PushOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(auto history, state_->HistoryOf(model));
  RDMAD_ASSIGN_OR_RETURN(auto connection, state_->LiveConnection(options.timeout));
  RDMAD_ASSIGN_OR_RETURN(auto push, push::StreamedPush::Begin(state_, std::move(connection),
                                                              std::move(history), options));
  return PushStream(std::move(push));
}

absl::StatusOr<Staged> Client::Stage(const std::string& model, absl::Span<const Shard> into,
                                     const PullOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(const auto prepared, PreparedShards::Create(into));
  return Stage(model, prepared, options);
}

absl::StatusOr<Staged> Client::Stage(const std::string& model, const PreparedShards& into,
                                     const PullOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(auto pull, BeginPull(*state_, model, into.destination_, options));
  return Staged(std::move(pull));
}

absl::StatusOr<Staged> Client::StageAll(const std::string& model, const PullOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(auto pull, BeginPull(*state_, model, nullptr, options));
  return Staged(std::move(pull));
}

absl::StatusOr<Subscription> Client::Subscribe(const std::string& model,
                                               absl::Span<const Shard> into,
                                               const SubscribeOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(const auto prepared, PreparedShards::Create(into));
  return Subscribe(model, prepared, options);
}

absl::StatusOr<Subscription> Client::Subscribe(const std::string& model, const PreparedShards& into,
                                               const SubscribeOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(auto follower, Follow(state_, model, into.destination_, options));
  return Subscription(std::move(follower));
}

absl::StatusOr<Subscription> Client::SubscribeAll(const std::string& model,
                                                  const SubscribeOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(auto follower, Follow(state_, model, nullptr, options));
  return Subscription(std::move(follower));
}

absl::StatusOr<PullReport> Client::Pull(const std::string& model, absl::Span<const Shard> into,
                                        const PullOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(const auto prepared, PreparedShards::Create(into));
  return Pull(model, prepared, options);
}

absl::StatusOr<PullReport> Client::Pull(const std::string& model, const PreparedShards& into,
                                        const PullOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(const Staged staged, Stage(model, into, options));
  RDMAD_ASSIGN_OR_RETURN(PullReport report, staged.pull_->Write());
  staged.pull_->ConfirmInstall(/*is_ending=*/true);
  return report;
}

absl::StatusOr<VersionContents> Client::Describe(const std::string& model,
                                                 const PullOptions& options) {
  return session::Describe(*state_, model, options);
}

absl::StatusOr<std::vector<std::string>> Client::Verify(const std::string& model,
                                                        absl::Span<const Shard> shards,
                                                        const PullOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(const auto history, state_->HistoryOf(model));
  RDMAD_ASSIGN_OR_RETURN(const v1::VersionQuery query, session::MakeQuery(*history, options));
  RDMAD_ASSIGN_OR_RETURN(const auto checked, tensors::CheckShards(shards));
  RDMAD_ASSIGN_OR_RETURN(const auto connection, state_->LiveConnection(options.timeout));
  return pull::FindDifferences(*connection, query, checked);
}

absl::StatusOr<std::vector<VersionInfo>> Client::ListVersions(const std::string& model) {
  return session::ListVersions(*state_, model);
}

absl::StatusOr<Pin> Client::PinVersion(const std::string& model, const PullOptions& options) {
  RDMAD_ASSIGN_OR_RETURN(const session::Pinned pinned,
                         session::PinVersion(*state_, model, options));
  return Pin(std::make_unique<session::Loan>(pinned.connection, pinned.pin.pin()),
             pinned.pin.version(), pinned.pin.run());
}

absl::StatusOr<std::vector<ReaderInfo>> Client::ListReaders(const std::string& model) {
  return session::ListReaders(*state_, model);
}

absl::Status Client::WaitInstalled(const std::string& model, uint64_t version,
                                   const WaitInstalledOptions& options) {
  return session::WaitInstalled(*state_, model, version, options);
}

absl::Status Client::Remove(const std::string& model, std::optional<uint64_t> version) {
  return session::Remove(*state_, model, version);
}

absl::Status Client::Close(absl::Duration timeout) {
  return state_ == nullptr ? absl::OkStatus() : state_->Close(timeout, /*failed=*/false);
}

absl::Status Client::CloseAfterFailure(absl::Duration timeout) {
  return state_ == nullptr ? absl::OkStatus() : state_->Close(timeout, /*failed=*/true);
}

}  // namespace rdmad
