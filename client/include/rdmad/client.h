#pragma once

// The C++ client of rdmad. docs/cpp-client.md is the guide. docs/concepts.md defines the words used
// here (version, run, shard, box, part), and docs/runs.md explains how jobs are told apart.
//
//   auto client = rdmad::Client::Connect();
//   client->Push("policy", shards, {.version = step, .rank = rank, .world_size = n});
//   client->Pull("policy", shards, {.version = step});
//
// Later releases may add fields at the ends of the option and report structs.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "rdmad/dtype.h"

namespace rdmad {

// How many elements of an FP8 weight share one scale. docs/fp8.md has the arithmetic.
enum class Fp8Scale : uint8_t {
  kPerTensor,  // One scalar for the whole tensor, pushed as `<name>_scale`.
  kPerBlock,   // One for each 128 x 128 block of the last two dimensions, as `<name>_scale_inv`.
};

// Host or GPU memory that holds a named tensor, or one box (a rectangular slice) of it. Several
// shards may have the same name.
struct Shard {
  std::string name;
  DType dtype = DType::kU8;
  void* data = nullptr;        // The first element. A push only reads it.
  std::vector<int64_t> shape;  // The shape of this shard. Empty for a scalar.

  std::vector<int64_t> global_shape;  // The whole tensor's shape. Empty means `shape`.
  std::vector<int64_t> offset;        // The shard's start in the whole tensor. Empty means zeros.
  std::vector<int64_t> strides;       // In elements. Empty means dense and row-major.

  // Ranks that push the same box must push the same bytes, unless they set `per_rank`. Readers then
  // get the lowest rank's bytes.
  bool per_rank = false;

  // Makes a push convert the elements to this type, rounding to nearest even. Both `dtype` and
  // `cast_to` must be F32, BF16 or F16.
  std::optional<DType> cast_to;

  // The GPU that `data` is on, as cudaSetDevice numbers them. Absent for host memory.
  std::optional<int> cuda_device;

  // A cudaStream_t of `cuda_device`; null is the default stream. A push or an install runs after
  // the work that is queued on this stream, and is complete when its call returns.
  void* cuda_stream = nullptr;

  // Makes a push quantise the shard to F8_E4M3 and add its F32 scales to the version. The shard
  // must be F32, BF16 or F16, have at least two dimensions, and hold only finite values. If a scale
  // also covers elements of another rank's shard, the push waits for that rank.
  std::optional<Fp8Scale> fp8;
};

// A box of a tensor that a reader asks for without giving memory to install it into. The fields
// mean the same as in Shard.
struct Want {
  std::string name;
  DType dtype = DType::kU8;
  std::vector<int64_t> shape;
  std::vector<int64_t> global_shape;
  std::vector<int64_t> offset;
};

// Reports progress periodically, on the thread that made the call.
using ProgressCallback = std::function<void(uint64_t done_bytes, uint64_t total_bytes)>;

struct ConnectOptions {
  std::string socket;      // Empty means RDMAD_SOCKET, or else the daemon's default.
  std::string name_space;  // Empty means RDMAD_NAMESPACE, or else "default".
};

struct PushOptions {
  // The version's number. Absent means the run's highest number plus one. Set it when there are
  // several ranks, because only the number tells the daemon which parts belong to the same step.
  std::optional<uint64_t> version;

  int rank = 0;
  int world_size = 1;

  // The run's label. Empty means RDMAD_RUN. With neither, the daemon tells runs apart by itself.
  std::string run;

  // How many versions to keep. Zero means the daemon's --keep. Only rank 0's value is used.
  int keep = 0;

  // Extra names for pushed tensors, from alias to tensor. Tied weights need this, for example
  // {"lm_head.weight", "embed.weight"}.
  std::map<std::string, std::string> aliases;

  std::map<std::string, std::string> metadata;  // Rank 0's metadata is kept with the version.

  // Limits the wait for memory, and then, separately, each wait for the other ranks.
  absl::Duration timeout = absl::Minutes(5);

  ProgressCallback on_progress;

  // Identifies the job: the same string in all of its ranks, and in no other job. See docs/runs.md.
  std::string job;

  // Marks the push as a publication rather than a step of a training loop. Other jobs may then push
  // the model too, and readers still get the version after this process has exited.
  bool publication = false;

  // Pushes even if a live trainer owns the model. That trainer is fenced: its later pushes fail.
  bool force = false;

  // Makes the daemon refuse the version unless some rank has a shard with `fp8` set.
  bool expect_fp8 = false;
};

struct PullOptions {
  std::optional<uint64_t> version;  // The version to wait for. Absent means the newest.

  // Limits the wait for the version to commit and to arrive.
  absl::Duration timeout = absl::Minutes(5);

  ProgressCallback on_progress;

  // Reads only this run's versions. Absent means RDMAD_RUN. With neither, `version` refers to the
  // current run, and if the last job is over the call waits for the next job. See docs/runs.md.
  std::optional<std::string> run;

  // If false, shards whose names the version lacks are left untouched and listed in
  // PullReport::missing, though at least one name must match. An FP8 weight and its scales may then
  // also be sharded differently from each other.
  bool strict = true;

  // For a tool that inspects weights and does not serve them, such as rdmactl. An observer does not
  // count as a reader, and may read the versions of a job that is over.
  bool observer = false;
};

struct SubscribeOptions {
  // Names the ranks of one inference replica. All `size` ranks of a group are offered the same
  // versions, in the same order. Empty means no group.
  std::string group;
  int rank = 0;
  int size = 1;

  // Limits the wait for each version to arrive, once it has committed.
  absl::Duration timeout = absl::Minutes(5);

  bool strict = true;              // As PullOptions::strict.
  std::optional<std::string> run;  // As PullOptions::run.
};

struct WindowOptions {
  // How much GPU memory the window uses. It uses more only if a shard is larger than a third of
  // this size, or if the caller keeps shards (see Window::Next).
  uint64_t size_bytes = uint64_t{384} << 20U;
};

// Chooses which replicas WaitInstalled waits for. A replica is a whole subscription group, or a
// reader that is in no group. With neither `groups` nor `count`, the call waits for every connected
// replica, and for at least one.
struct WaitInstalledOptions {
  std::vector<std::string> groups;

  // How many replicas are enough: among `groups`, or among all if `groups` is empty.
  uint32_t count = 0;

  // Absent means RDMAD_RUN, or else the run that this client pushed in, or else the current run.
  std::optional<std::string> run;

  absl::Duration timeout = absl::Minutes(5);
};

// An immutable list of tensor names. Copies share the list, because a report may name 100,000
// unread tensors at each step.
class NameList {
 public:
  using value_type = std::string;
  using const_iterator = std::vector<std::string>::const_iterator;

  explicit NameList(std::vector<std::string> names = {})
      : names_(std::make_shared<const std::vector<std::string>>(std::move(names))) {}

  // There is no move constructor, so a moved-from NameList keeps its list.
  NameList(const NameList&) = default;
  NameList& operator=(const NameList&) = default;

  const_iterator begin() const { return names_->begin(); }
  const_iterator end() const { return names_->end(); }
  size_t size() const { return names_->size(); }
  bool empty() const { return names_->empty(); }

 private:
  std::shared_ptr<const std::vector<std::string>> names_;
};

// What a pull fetched, from where, and how long it took.
struct PullReport {
  // The transport that brought bytes from one node, and the reason for that choice.
  struct Route {
    std::string node;
    std::string transport;
    std::string reason;

    // Why preferred transports were not used. Empty if `transport` is the first choice.
    std::string fallback_cause;
  };

  uint64_t version = 0;
  std::string run;
  uint64_t bytes = 0;  // The size of what was pulled. Tied names count once.

  // Splits `bytes` by transport: "shm" for the same node, or a name from --transports.
  std::map<std::string, uint64_t> bytes_by_transport;

  std::vector<Route> routes;
  double seconds = 0;                // From the request to the end of the install.
  double transfer_seconds = 0;       // The part of `seconds` spent moving bytes between nodes.
  double install_seconds = 0;        // The part of `seconds` spent writing the shards.
  std::vector<std::string> missing;  // Wanted names that the version lacks, if `strict` was false.

  // Why bytes for a GPU went through host memory. Empty if none did.
  std::string host_staging;

  // Bytes that crossed between nodes. With deltas, this can be far less than `bytes`.
  uint64_t wire_bytes = 0;

  NameList unread;  // Pushed names that this pull did not ask for.

  // Newer versions that were skipped, because the nodes that held them were lost.
  std::vector<uint64_t> passed_over;

  uint64_t gpu_bytes = 0;  // The part of `bytes` that was staged on the reader's GPU.

  // True if the only reason in `host_staging` is that the GPU had no more room, which is normal.
  bool host_staging_is_planned = false;
};

// What a committed version holds.
struct VersionContents {
  struct Tensor {
    std::string name;
    DType dtype = DType::kU8;
    std::vector<int64_t> shape;
  };

  uint64_t version = 0;
  std::string run;
  std::vector<Tensor> tensors;
  std::map<std::string, std::string> aliases;
  std::map<std::string, std::string> metadata;
  std::vector<uint64_t> passed_over;  // As PullReport::passed_over.
};

// A committed version, as `rdmactl ls` shows it.
struct VersionInfo {
  std::string model;
  uint64_t version = 0;
  std::string run;
  uint64_t bytes = 0;
  std::vector<std::string> fetching;  // The nodes that are fetching part of the version now.
  double age_seconds = 0;             // The time since the version committed.
  bool pinned = false;
};

// A connected reader (a client, or one rank of a group), and the version that it serves.
struct ReaderInfo {
  std::string node;
  std::string client;  // For display, such as "pid 4242".
  std::string group;
  int rank = 0;
  std::string run;
  std::optional<uint64_t> version;  // Absent for a subscriber that has installed nothing yet.
  double age_seconds = 0;           // The time since the reader installed `version`.
};

// The tensors of a staged version, from Staged::List, Staged::Map or Window::Next.
struct StagedTensors {
  std::vector<Shard> shards;  // In the order requested, without any that the version lacks.

  // From alias to tensor. Set only after StageAll or SubscribeAll.
  std::map<std::string, std::string> aliases;

  // Keeps the shards' memory valid. After Staged::Map, it also keeps the version's memory on loan
  // from the daemon.
  std::shared_ptr<const void> owner;
};

// Internal classes, which are not part of the API.
namespace tensors {
struct ShardSet;
}  // namespace tensors
namespace session {
class ClientState;
class Loan;
class PendingCommit;
}  // namespace session
namespace push {
class StreamedPush;
}  // namespace push
namespace pull {
class Destination;
class Follower;
class StagedPull;
class WindowReader;
}  // namespace pull

// Shards that are validated and serialised once, for a loop that pushes or pulls very many tensors
// at each step. The shards' memory must not move. Any client may use the object, and copies are
// cheap. Thread-safe.
class PreparedShards {
 public:
  static absl::StatusOr<PreparedShards> Create(absl::Span<const Shard> shards);

  // Describes boxes to stage or subscribe to without a destination. With `cuda_device`, the boxes
  // are staged on that GPU or in host memory pinned for it: use Staged::Read. Without it, use
  // Staged::Map. In both cases, Staged::Install(into) accepts shards that have the same names,
  // dtypes and boxes, in the same order.
  static absl::StatusOr<PreparedShards> Wanting(absl::Span<const Want> wants,
                                                std::optional<int> cuda_device = std::nullopt);

  // There is no move constructor, so a moved-from object stays usable.
  PreparedShards(const PreparedShards&) = default;
  PreparedShards& operator=(const PreparedShards&) = default;

 private:
  friend class Client;
  friend class pull::Destination;
  explicit PreparedShards(std::shared_ptr<const tensors::ShardSet> set);

  std::shared_ptr<const tensors::ShardSet> set_;
  std::shared_ptr<pull::Destination> destination_;
};

// The result of a push: one rank's finished snapshot, which may not have committed yet. Copies of a
// handle share one outcome. Thread-safe.
class PushHandle {
 public:
  uint64_t version() const;
  const std::string& run() const;

  // How many bytes of the snapshot are in GPU memory.
  uint64_t gpu_bytes() const;

  // Why part of a snapshot of GPU shards is in host memory. Empty if no part is.
  const std::string& host_staging() const;

  // True if the only reason is that the GPU had no more room, which is normal.
  bool host_staging_is_planned() const;

  // Waits until the version commits, or returns the reason that it failed. PushOptions::timeout
  // limits how long the commit may take. If `timeout` expires first, this returns DEADLINE_EXCEEDED
  // and the push continues.
  absl::Status WaitCommitted(absl::Duration timeout = absl::InfiniteDuration()) const;

 private:
  friend class Client;
  friend class PushStream;
  explicit PushHandle(std::shared_ptr<session::PendingCommit> commit);

  std::shared_ptr<session::PendingCommit> commit_;
};

// A push whose tensors are added one at a time. Destroying the stream before Finish aborts the
// version. Use it from one thread at a time.
class PushStream {
 public:
  PushStream(PushStream&&) noexcept;
  PushStream& operator=(PushStream&&) noexcept;
  ~PushStream();

  // Copies the shards. The caller may change or free them once this returns.
  absl::Status Add(absl::Span<const Shard> shards);

  // Records a tied weight. `shards` are all the shards of one tensor. If their boxes and bytes
  // equal those already added under the name `target`, makes their name an alias of `target` and
  // returns true. Otherwise adds nothing and returns false.
  absl::StatusOr<bool> AddAsAlias(absl::Span<const Shard> shards, const std::string& target);

  // Ends the stream. The result is the same as that of Client::Push.
  absl::StatusOr<PushHandle> Finish();

  // Aborts the version. The other ranks' errors include `reason`.
  void Abort(absl::string_view reason);

 private:
  friend class Client;
  explicit PushStream(std::unique_ptr<push::StreamedPush> push);

  std::unique_ptr<push::StreamedPush> push_;
};

// Hands out staged shards in GPU memory, a few at a time, and copies the next few in the
// background. A Window may outlive its Staged. Use it from one thread at a time.
class Window {
 public:
  Window(Window&&) noexcept;
  Window& operator=(Window&&) noexcept;
  ~Window();

  // Returns the next shards, dense and in the order requested, or nullopt after the last. Their
  // memory is reused once the caller has dropped `owner` and every CUDA stream has finished with
  // it. Shards that the caller keeps stay valid, and the window then allocates more memory.
  absl::StatusOr<std::optional<StagedTensors>> Next();

 private:
  friend class Staged;
  explicit Window(std::unique_ptr<pull::WindowReader> reader);

  std::unique_ptr<pull::WindowReader> reader_;
};

// A version that is being fetched to this node, or has arrived. Destroying the object cancels the
// fetch, or lets the daemon reuse the staged memory. Use it from one thread at a time.
class Staged {
 public:
  Staged(Staged&&) noexcept;
  Staged& operator=(Staged&&) noexcept;
  ~Staged();

  // Returns whether Install could start at once. Does not wait.
  absl::StatusOr<bool> Ready();

  // Returns once every wanted byte is on this node and checked.
  absl::Status Wait();

  // Waits for the bytes, then writes the shards. Either writes all of them from one version, or
  // returns an error and has written nothing (WHOLE). Once the bytes have arrived, the install
  // succeeds even if the daemon dies. Only a GPU failure can stop it half-way, with DATA_LOSS.
  absl::StatusOr<PullReport> Install();

  // Like Install(), but for shards whose memory has moved. Only `data`, `strides` and `cuda_stream`
  // may differ from the shards that were staged. If those were in host memory, `cuda_device` may
  // differ too.
  absl::StatusOr<PullReport> Install(absl::Span<const Shard> into);

  // Waits for the bytes, and returns the report so far. Writes nothing.
  absl::StatusOr<PullReport> Report();

  // Waits for the bytes, and lists the staged shards with null `data`. Writes nothing.
  absl::StatusOr<StagedTensors> List();

  // Waits for the bytes, and returns the shards as dense, copy-on-write views of the daemon's
  // memory. The views may outlive this object and the client, but a forked child cannot use them.
  // Fails if the version was staged for a GPU.
  absl::StatusOr<StagedTensors> Map();

  // Waits for the bytes, and returns a Window over them. The version must have been staged with
  // PreparedShards::Wanting and a `cuda_device`. The reader counts as serving the version once
  // Window::Next has returned nullopt.
  absl::StatusOr<Window> Read(const WindowOptions& options = {});

 private:
  friend class Client;
  friend class Subscription;
  friend class pull::StagedPull;
  explicit Staged(std::unique_ptr<pull::StagedPull> pull);

  std::unique_ptr<pull::StagedPull> pull_;
};

// Makes the daemon stage a model's newest version whenever there is a new one. A subscription
// survives errors and restarts of the daemon. Use it from one thread at a time.
class Subscription {
 public:
  Subscription(Subscription&&) noexcept;
  Subscription& operator=(Subscription&&) noexcept;
  ~Subscription();

  // Returns the next version, ready to install, if every rank of the group has staged it. Otherwise
  // returns nullopt.
  absl::StatusOr<std::optional<Staged>> Poll();

  // Like Poll, but waits for the next version. Returns DEADLINE_EXCEEDED after `timeout`.
  absl::StatusOr<Staged> Wait(absl::Duration timeout = absl::Minutes(5));

 private:
  friend class Client;
  explicit Subscription(std::unique_ptr<pull::Follower> follower);

  std::unique_ptr<pull::Follower> follower_;
};

// Keeps a version available to all readers, until the Pin is destroyed, its client is closed or its
// daemon stops. Only Client::Remove or `rdmactl rm` removes a pinned version.
class Pin {
 public:
  Pin(Pin&&) noexcept;
  Pin& operator=(Pin&&) noexcept;
  ~Pin();

  uint64_t version() const { return version_; }
  const std::string& run() const { return run_; }

 private:
  friend class Client;
  Pin(std::unique_ptr<session::Loan> loan, uint64_t version, std::string run);

  std::unique_ptr<session::Loan> loan_;
  uint64_t version_;
  std::string run_;
};

// A connection to this node's daemon. Thread-safe. If the daemon restarts, the next call
// reconnects.
//
// A forked child inherits none of the client's sockets or mappings and cannot use the client, but
// may connect for itself. A call that starts to wait for a job's next run prints a warning on
// standard error.
class Client {
 public:
  static absl::StatusOr<Client> Connect(const ConnectOptions& options = {});

  Client(Client&&) noexcept;
  Client& operator=(Client&&) noexcept;

  // Calls Close, and prints any error on standard error.
  ~Client();

  // Takes a snapshot of this rank's shards. The caller may change them once this returns (FROZEN).
  // Does not wait for other ranks, unless they share an FP8 scale with this rank.
  //
  // If an earlier push failed and nobody called WaitCommitted on it, this push is still made, and
  // then returns the earlier push's error.
  absl::StatusOr<PushHandle> Push(const std::string& model, absl::Span<const Shard> shards,
                                  const PushOptions& options = {});
  absl::StatusOr<PushHandle> Push(const std::string& model, const PreparedShards& shards,
                                  const PushOptions& options = {});

  // Like Push, for tensors that do not all exist at once.
  absl::StatusOr<PushStream> BeginPush(const std::string& model, const PushOptions& options = {});

  // Starts to fetch a version for `into`, and writes nothing yet. The memory of `into` must stay
  // valid until Staged::Install returns.
  absl::StatusOr<Staged> Stage(const std::string& model, absl::Span<const Shard> into,
                               const PullOptions& options = {});
  absl::StatusOr<Staged> Stage(const std::string& model, const PreparedShards& into,
                               const PullOptions& options = {});

  // Starts to fetch every tensor of a version, whole. Then call Staged::Map, or allocate the shards
  // that Staged::List describes and call Staged::Install(into).
  absl::StatusOr<Staged> StageAll(const std::string& model, const PullOptions& options = {});

  // Like Stage, for each new version in turn.
  absl::StatusOr<Subscription> Subscribe(const std::string& model, absl::Span<const Shard> into,
                                         const SubscribeOptions& options = {});
  absl::StatusOr<Subscription> Subscribe(const std::string& model, const PreparedShards& into,
                                         const SubscribeOptions& options = {});

  // Like StageAll, for each new version in turn.
  absl::StatusOr<Subscription> SubscribeAll(const std::string& model,
                                            const SubscribeOptions& options = {});

  // Calls Stage, then Staged::Install.
  absl::StatusOr<PullReport> Pull(const std::string& model, absl::Span<const Shard> into,
                                  const PullOptions& options = {});
  absl::StatusOr<PullReport> Pull(const std::string& model, const PreparedShards& into,
                                  const PullOptions& options = {});

  // Waits for a version as Pull does, and lists its tensors, aliases and metadata.
  absl::StatusOr<VersionContents> Describe(const std::string& model,
                                           const PullOptions& options = {});

  // Returns the names of the shards whose bytes differ from the version's, or which the version
  // lacks. The caller and the nodes that hold the version each hash their own copy, so no weights
  // move. The shards may be cut in any way.
  absl::StatusOr<std::vector<std::string>> Verify(const std::string& model,
                                                  absl::Span<const Shard> shards,
                                                  const PullOptions& options = {});

  // Lists the versions of `model`, or of the whole namespace if `model` is empty. They are sorted
  // by model name, then oldest first.
  absl::StatusOr<std::vector<VersionInfo>> ListVersions(const std::string& model = "");

  // Waits for a version as Pull does, and pins it.
  absl::StatusOr<Pin> PinVersion(const std::string& model, const PullOptions& options = {});

  // Lists the model's connected readers on every node, with the version that each serves.
  absl::StatusOr<std::vector<ReaderInfo>> ListReaders(const std::string& model);

  // Waits until replicas serve `version`, or a later version of the same run. On a timeout, the
  // error names the replicas that are late.
  absl::Status WaitInstalled(const std::string& model, uint64_t version,
                             const WaitInstalledOptions& options = {});

  // Removes one version. Without `version`, removes the whole model, whose version numbers may then
  // start again.
  absl::Status Remove(const std::string& model, std::optional<uint64_t> version = {});

  // Waits for pending commits, which disconnecting would abort, and then disconnects. Returns the
  // first push failure that no call has reported yet.
  absl::Status Close(absl::Duration timeout = absl::Minutes(1));

  // Like Close, for a program that is ending in an error. The daemon treats the trainer as having
  // died, so that readers do not take its weights for a finished job's. See docs/runs.md.
  absl::Status CloseAfterFailure(absl::Duration timeout = absl::Minutes(1));

 private:
  explicit Client(std::shared_ptr<session::ClientState> state);

  std::shared_ptr<session::ClientState> state_;
};

}  // namespace rdmad
