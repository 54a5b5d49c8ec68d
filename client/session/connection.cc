#include "client/session/connection.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <tuple>
#include <utility>

#include "common/clock.h"
#include "common/document_limit.h"
#include "common/environment.h"
#include "common/text.h"
#include "common/unix_socket.h"

namespace rdmad::session {
namespace {

// Well below gRPC's default limit of 4 MiB for a message.
constexpr size_t kChunkBytes = 1 * kMiB;

// Limits on the caches of uploads, plans and arrangements (BOUNDED). A full cache is emptied.
constexpr size_t kUploadsRemembered = 1024;
constexpr size_t kPlansRemembered = 16;

// Every rank of a node copies at once, and a few threads each already saturate its memory.
constexpr int kMaxCopyThreads = 8;

// Initialises the globals that take a lock on first use, with forks held off. A child forked during
// a first use would find the lock held for ever.
void InitialiseLazyGlobals() {
  const MutexLock no_forks(process::ForkMutex());
  std::ignore = v1::Greeting::descriptor();  // Builds those of all the API's messages.
  Checksum({});                              // Chooses an instruction set.
}

absl::StatusOr<UniqueFd> ConnectTo(const std::string& path, int type) {
  RDMAD_ASSIGN_OR_RETURN(UniqueFd socket, process::NewUninheritedSocket(type));
  RDMAD_RETURN_IF_ERROR(ConnectUnix(socket.get(), path));
  return socket;
}

absl::StatusOr<std::shared_ptr<Connection>> ConnectBoth(const std::string& path) {
  RDMAD_ASSIGN_OR_RETURN(UniqueFd rpc, ConnectTo(path, SOCK_STREAM));
  RDMAD_ASSIGN_OR_RETURN(UniqueFd descriptors,
                         ConnectTo(DescriptorSocketPath(path), SOCK_SEQPACKET));
  return process::MakeSharedForThisProcess<Connection>(std::move(descriptors), std::move(rpc));
}

absl::Status ExplainFailureToConnect(const std::string& path, const absl::Status& cause) {
  const absl::Status error = WithContext(cause, "cannot reach rdmad at " + Quote(path));
  if (absl::IsPermissionDenied(cause)) {
    return WithAdvice(error,
                      "This user needs write permission on that socket and the .fd beside it");
  }
  if (absl::IsResourceExhausted(cause)) {
    return WithAdvice(error, "Close some of this process's files, or raise its limit (ulimit -n)");
  }
  if (cause == ErrnoError(EAGAIN, "connect")) {
    return WithAdvice(
        error, "Its queue of connections is full; check whether it is stopped or overloaded");
  }
  return Unavailable("%s. Start the daemon, or name its socket with RDMAD_SOCKET", error.message());
}

v1::ReleaseRequest MakeRelease(uint64_t session, uint64_t stage,
                               std::optional<Connection::Install> install) {
  v1::ReleaseRequest request;
  request.set_session(session);
  request.set_stage(stage);
  if (install) {
    request.set_installed(true);
    request.set_install_seconds(absl::ToDoubleSeconds(install->ended - install->began));
    request.set_install_age_seconds(absl::ToDoubleSeconds(MonotonicNow() - install->ended));
  }
  return request;
}

}  // namespace

std::string ChooseSocket(const std::string& given) {
  if (!given.empty()) return given;
  if (std::string variable = GetVariable("RDMAD_SOCKET"); !variable.empty()) return variable;
  // Prefer this user's own daemon to the system's. Check the owner, because anyone can create a
  // path under /tmp.
  const std::string own = DefaultSocketPath();
  struct stat info = {};
  return stat(own.c_str(), &info) == 0 && info.st_uid == geteuid() ? own : kSystemSocketPath;
}

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(const std::string& socket_path) {
  InitialiseLazyGlobals();
  RDMAD_RETURN_IF_ERROR(CheckSocketPath(socket_path));
  absl::StatusOr<std::shared_ptr<Connection>> connection = ConnectBoth(socket_path);
  if (!connection.ok()) return ExplainFailureToConnect(socket_path, connection.status());
  const absl::StatusOr<uint64_t> session = (*connection)->mapper_.ReadGreeting();
  if (absl::IsResourceExhausted(session.status())) {
    return WithContext(session.status(), "rdmad at " + Quote(socket_path) + " refused this client");
  }
  if (!session.ok()) return ExplainFailureToConnect(socket_path, session.status());
  (*connection)->session_ = *session;
  return connection;
}

absl::StatusOr<v1::GetStatusResponse> AskForStatus(const std::string& socket_path) {
  const absl::StatusOr<std::shared_ptr<Connection>> connection = Connection::Open(socket_path);
  if (connection.ok()) return (*connection)->Call<v1::GetStatusResponse>(v1::GetStatusRequest());
  if (!absl::IsResourceExhausted(connection.status())) return connection.status();
  absl::StatusOr<UniqueFd> socket = ConnectTo(socket_path, SOCK_STREAM);
  if (!socket.ok()) return connection.status();
  RpcChannel channel(*std::move(socket));
  v1::GetStatusResponse status;
  if (!channel.Call(v1::GetStatusRequest(), status, kAnswerGrace, /*interruptible=*/false).ok()) {
    return connection.status();
  }
  return status;
}

Connection::Connection(UniqueFd descriptor_socket, UniqueFd rpc_socket)
    : mapper_(std::move(descriptor_socket)),
      channel_(std::move(rpc_socket)),
      releases_(channel_),
      copy_threads_("rdmad-copy", std::min(UsableCores(), kMaxCopyThreads) - 1) {}

absl::StatusOr<std::string> Connection::Upload(const std::string& bytes, Fingerprint key,
                                               bool again) {
  RDMAD_RETURN_IF_ERROR(CheckNotForked());
  RDMAD_RETURN_IF_ERROR(CheckDocumentSize(bytes.size()));
  const MutexLock lock(upload_mutex_);
  if (const auto known = uploaded_.find(key); known != uploaded_.end() && !again)
    return known->second;

  v1::UploadRequest request;
  request.set_session(session_);
  for (size_t offset = 0;; offset += kChunkBytes) {
    request.set_offset(offset);
    request.set_chunk(bytes.substr(offset, kChunkBytes));
    request.set_last(bytes.size() - offset <= kChunkBytes);
    // On the last chunk the daemon fingerprints the whole document, so allow it extra time.
    RDMAD_ASSIGN_OR_RETURN(const auto response, Call<v1::UploadResponse>(request, kAnswerGrace));
    if (!request.last()) continue;
    if (uploaded_.size() >= kUploadsRemembered) uploaded_.clear();
    return uploaded_[key] = response.document();
  }
}

absl::Status Connection::Download(const std::string& id, google::protobuf::Message& document) {
  std::string bytes;
  v1::DownloadRequest request;
  request.set_document(id);
  for (bool last = false; !last;) {
    request.set_offset(bytes.size());
    RDMAD_ASSIGN_OR_RETURN(const auto response, Call<v1::DownloadResponse>(request));
    bytes += response.chunk();
    last = response.last();
  }
  if (document.ParseFromString(bytes)) return absl::OkStatus();
  return Internal("the daemon sent a malformed %s", document.GetTypeName());
}

void Connection::Release(uint64_t stage, std::optional<Install> install) {
  if (!CheckNotForked().ok()) return;  // The loan is the parent's.
  releases_.Send(MakeRelease(session_, stage, install));
}

void Connection::TellOfInstall(uint64_t stage, Install install) {
  if (!CheckNotForked().ok()) return;
  v1::ReleaseRequest request = MakeRelease(session_, stage, install);
  request.set_keep(true);
  releases_.Post(std::move(request));
}

absl::StatusOr<Connection::Plan> Connection::GetPlan(const std::string& id) {
  const MutexLock lock(plan_mutex_);
  if (const auto known = plans_.find(id); known != plans_.end()) return known->second;
  auto plan = std::make_shared<v1::InstallPlan>();
  RDMAD_RETURN_IF_ERROR(Download(id, *plan));
  if (plans_.size() >= kPlansRemembered) plans_.clear();
  google::protobuf::RepeatedPtrField<std::string> unread;
  unread.Swap(plan->mutable_unread());
  return plans_[id] = {std::move(plan), NameList({unread.begin(), unread.end()})};
}

absl::StatusOr<std::shared_ptr<const v1::Arrangement>> Connection::GetArrangement(
    const std::string& id) {
  const MutexLock lock(plan_mutex_);
  if (const auto known = arrangements_.find(id); known != arrangements_.end()) return known->second;
  auto arrangement = std::make_shared<v1::Arrangement>();
  RDMAD_RETURN_IF_ERROR(Download(id, *arrangement));
  if (arrangements_.size() >= kPlansRemembered) arrangements_.clear();
  return arrangements_[id] = std::move(arrangement);
}

}  // namespace rdmad::session
