#pragma once

// The C++ client of rdmad. docs/cpp-client.md is the guide.
//
//   auto client = rdmad::Client::Connect();
//   client->Push("policy", shards, {.version = step, .rank = rank, .world_size = n});
//   client->Pull("policy", shards, {.version = step});
//
// Option and report structs may gain fields at their ends.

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

// How much of an FP8 weight shares one scale. docs/fp8.md has the arithmetic.
enum class Fp8Scale : uint8_t {
  kPerTensor,  // All of it. The scale is a scalar, under the weight's name and "_scale".
  kPerBlock,   // Each 128 x 128 block of its last two dimensions, under its name and "_scale_inv".
};

// Host or GPU memory that holds a named tensor, or one box of it. A name may have several shards.
struct Shard {
  std::string name;
  DType dtype = DType::kU8;
  void* data = nullptr;        // The first element. A push only reads it.
  std::vector<int64_t> shape;  // Of this memory. Empty for a scalar.

  std::vector<int64_t> global_shape;  // Empty means that this is the whole tensor.
  std::vector<int64_t> offset;        // Within the whole tensor. Empty means zeros.
  std::vector<int64_t> strides;       // In elements. Empty means dense and row-major.

  // Ranks that push the same box must push the same bytes, unless they set this. Readers then get
  // the lowest rank's.
  bool per_rank = false;

  // A push stores it as this, rounding to nearest even. Both types must be F32, BF16 or F16.
  std::optional<DType> cast_to;

  // Set if `data` is on that GPU, as cudaSetDevice numbers them.
  std::optional<int> cuda_device;

  // A cudaStream_t of that device; null is the default stream. A push or an install follows the
  // work that is queued there, and is complete when its call returns.
  void* cuda_stream = nullptr;

  // A push stores it as F8_E4M3, and adds its F32 scales. It must be F32, BF16 or F16, have two
  // dimensions or more, and be finite. If it shares a scale with another shard, the push waits for
  // the rank that has that one.
  std::optional<Fp8Scale> fp8;
};

// A box of a tensor that a reader wants, though it has no memory for it. The fields are a Shard's.
struct Want {
  std::string name;
  DType dtype = DType::kU8;
  std::vector<int64_t> shape;
  std::vector<int64_t> global_shape;
  std::vector<int64_t> offset;
};

// Called now and then on the thread that is working or waiting.
using ProgressCallback = std::function<void(uint64_t done_bytes, uint64_t total_bytes)>;

struct ConnectOptions {
  std::string socket;      // Empty means RDMAD_SOCKET, or else the daemon's default.
  std::string name_space;  // Empty means RDMAD_NAMESPACE, or else "default".
};

struct PushOptions {
  // Absent means one more than the run's highest. With several ranks, give it: only the number
  // tells the daemon that their parts are of one step.
  std::optional<uint64_t> version;
  int rank = 0;
  int world_size = 1;
  std::string run;  // Empty means RDMAD_RUN. With neither, the daemon tells runs apart by itself.
  int keep = 0;     // Versions to keep. Zero means the daemon's --keep. Rank 0's counts.

  // Further names for pushed tensors, as for tied weights: {"lm_head.weight", "embed.weight"}.
  std::map<std::string, std::string> aliases;
  std::map<std::string, std::string> metadata;  // Rank 0's is kept with the version.

  // Bounds the wait for memory, and then each wait for the other ranks.
  absl::Duration timeout = absl::Minutes(5);
  ProgressCallback on_progress;

  // docs/runs.md explains these three.
  std::string job;           // Equal in all of this job's ranks, and in no other job's.
  bool publication = false;  // However often it pushes, it is no loop, and outlives its process.
  bool force = false;        // Fences a live trainer that is in the way.

  // The version is refused unless some rank has a shard with `fp8`.
  bool expect_fp8 = false;
};

struct PullOptions {
  std::optional<uint64_t> version;            // Waits for that one. Absent means the newest.
  absl::Duration timeout = absl::Minutes(5);  // For the version to commit and to arrive.
  ProgressCallback on_progress;

  // Only this run's versions. Absent means RDMAD_RUN. With neither, a number means the current
  // run's, and a job that is over is not read: see docs/runs.md.
  std::optional<std::string> run;

  // If false, names that the version lacks are left as they are, unless it lacks them all.
  // An FP8 weight and its scales may then be cut differently, too.
  bool strict = true;

  // For a tool that serves nothing, as rdmactl is. It also reads a job that is over.
  bool observer = false;
};

struct SubscribeOptions {
  // The `size` ranks of a group are offered the same versions, in the same order.
  std::string group;
  int rank = 0;
  int size = 1;

  absl::Duration timeout = absl::Minutes(5);  // For each version to arrive, once it has committed.
  bool strict = true;                         // As for a pull.
  std::optional<std::string> run;             // Likewise.
};

struct WindowOptions {
  // Of GPU memory. It takes more only for a shard that is over a third of this.
  uint64_t size_bytes = uint64_t{384} << 20U;
};

// A replica is a whole group, or a reader that is in none. With neither `groups` nor `count`, the
// wait is for all that are connected, and for one at least.
struct WaitInstalledOptions {
  std::vector<std::string> groups;
  uint32_t count = 0;              // Of replicas: any, or those of `groups`.
  std::optional<std::string> run;  // Absent means RDMAD_RUN, or else the current one.
  absl::Duration timeout = absl::Minutes(5);
};

// Names that never change. Copies share them, since a rank may leave 100,000 unread at each step.
class NameList {
 public:
  using value_type = std::string;
  using const_iterator = std::vector<std::string>::const_iterator;

  explicit NameList(std::vector<std::string> names = {})
      : names_(std::make_shared<const std::vector<std::string>>(std::move(names))) {}

  // A move copies too, so that none is ever without its list.
  NameList(const NameList&) = default;
  NameList& operator=(const NameList&) = default;

  const_iterator begin() const { return names_->begin(); }
  const_iterator end() const { return names_->end(); }
  size_t size() const { return names_->size(); }
  bool empty() const { return names_->empty(); }

 private:
  std::shared_ptr<const std::vector<std::string>> names_;
};

struct PullReport {
  // How the bytes came from one node, and why that way.
  struct Route {
    std::string node;
    std::string transport;
    std::string reason;
    std::string fallback_cause;  // Why no preferred transport was used. Empty if there is none.
  };

  uint64_t version = 0;
  std::string run;
  uint64_t bytes = 0;                                  // Tied names count once.
  std::map<std::string, uint64_t> bytes_by_transport;  // "shm", or as in --transports.
  std::vector<Route> routes;
  double seconds = 0;                // From the request to the end of the install.
  double transfer_seconds = 0;       // Of which, moving bytes between nodes,
  double install_seconds = 0;        // and writing to the shards.
  std::vector<std::string> missing;  // The names that were skipped, if it was not strict.

  // Why bytes for a GPU went through host memory. Otherwise empty.
  std::string host_staging;
  uint64_t wire_bytes = 0;  // What crossed between nodes: less than `bytes`, if little had changed.

  NameList unread;                    // Pushed names that this pull did not ask for.
  std::vector<uint64_t> passed_over;  // Newer versions, which were lost with their holders.

  uint64_t gpu_bytes = 0;                // Of `bytes`, those that were staged on the reader's GPU.
  bool host_staging_is_planned = false;  // The GPU merely had no more room, which is no fault.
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
  std::vector<uint64_t> passed_over;  // As in a PullReport.
};

// A committed version, as `rdmactl ls` shows it.
struct VersionInfo {
  std::string model;
  uint64_t version = 0;
  std::string run;
  uint64_t bytes = 0;
  std::vector<std::string> fetching;  // The nodes that are staging some of it now.
  double age_seconds = 0;             // Since its commit.
  bool pinned = false;
};

// A connected client, or one rank of a group, and what it serves.
struct ReaderInfo {
  std::string node;
  std::string client;  // For people: "pid 4242".
  std::string group;
  int rank = 0;
  std::string run;
  std::optional<uint64_t> version;  // Absent for a subscriber that has installed nothing yet.
  double age_seconds = 0;           // Since that install.
};

// What a Staged holds.
struct StagedTensors {
  std::vector<Shard> shards;  // In the order in which they were asked for, less any missing.
  std::map<std::string, std::string> aliases;  // If everything was asked for.
  std::shared_ptr<const void> owner;           // Keeps the shards' memory, and the version's lease.
};

// The library's own parts.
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

// Shards that are checked and described once, for a loop that pushes or pulls very many at each
// step. Their memory must stay where it is. It belongs to no client, and copies are cheap.
// Thread-safe.
class PreparedShards {
 public:
  static absl::StatusOr<PreparedShards> Create(absl::Span<const Shard> shards);

  // To stage or subscribe with no memory. With a `cuda_device`, they are staged on that GPU or in
  // memory that is pinned for it, for Staged::Read. Without, they are for Staged::Map. Either way,
  // Install takes shards with the same entries.
  static absl::StatusOr<PreparedShards> Wanting(absl::Span<const Want> wants,
                                                std::optional<int> cuda_device = std::nullopt);

  // A move copies too, so that none is ever empty.
  PreparedShards(const PreparedShards&) = default;
  PreparedShards& operator=(const PreparedShards&) = default;

 private:
  friend class Client;
  friend class pull::Destination;
  explicit PreparedShards(std::shared_ptr<const tensors::ShardSet> set);

  std::shared_ptr<const tensors::ShardSet> set_;
  std::shared_ptr<pull::Destination> destination_;
};

// One rank's sealed part of a version. Copies share one outcome. Thread-safe.
class PushHandle {
 public:
  uint64_t version() const;
  const std::string& run() const;

  // How much of the snapshot is on the GPU, and why the rest of one of GPU shards is not. It is
  // planned if the GPU merely had no more room, which is no fault.
  uint64_t gpu_bytes() const;
  const std::string& host_staging() const;
  bool host_staging_is_planned() const;

  // Waits until the version commits, or returns why it did not. The push's own timeout bounds
  // that. If `timeout` ends first, the result is DEADLINE_EXCEEDED and the push goes on.
  absl::Status WaitCommitted(absl::Duration timeout = absl::InfiniteDuration()) const;

 private:
  friend class Client;
  friend class PushStream;
  explicit PushHandle(std::shared_ptr<session::PendingCommit> commit);

  std::shared_ptr<session::PendingCommit> commit_;
};

// A push whose tensors come one at a time. Unless it is finished, destroying it aborts the version.
// Use it from one thread at a time.
class PushStream {
 public:
  PushStream(PushStream&&) noexcept;
  PushStream& operator=(PushStream&&) noexcept;
  ~PushStream();

  // Copies the shards; once it returns they may change.
  absl::Status Add(absl::Span<const Shard> shards);

  // If the shards of this one tensor have the boxes and bytes that were added for `target`, makes
  // their name an alias of it. Otherwise it adds nothing, and returns false.
  absl::StatusOr<bool> AddAsAlias(absl::Span<const Shard> shards, const std::string& target);

  absl::StatusOr<PushHandle> Finish();

  // The other ranks are given the reason.
  void Abort(absl::string_view reason);

 private:
  friend class Client;
  explicit PushStream(std::unique_ptr<push::StreamedPush> push);

  std::unique_ptr<push::StreamedPush> push_;
};

// Gives staged shards in GPU memory, a few at a time, and copies the next meanwhile. It may outlive
// its Staged. Use it from one thread at a time.
class Window {
 public:
  Window(Window&&) noexcept;
  Window& operator=(Window&&) noexcept;
  ~Window();

  // The next shards, dense and in the order in which they were asked for, or nothing after the
  // last. Their memory is used again once their `owner` has been let go, and every stream has
  // finished with it. Those that are kept stay right, and the window then takes more memory.
  absl::StatusOr<std::optional<StagedTensors>> Next();

 private:
  friend class Staged;
  explicit Window(std::unique_ptr<pull::WindowReader> reader);

  std::unique_ptr<pull::WindowReader> reader_;
};

// A version on its way to this node. Destroying it cancels that, or ends the loan of what arrived.
// Use it from one thread at a time.
class Staged {
 public:
  Staged(Staged&&) noexcept;
  Staged& operator=(Staged&&) noexcept;
  ~Staged();

  // Whether Install could start at once. Does not wait.
  absl::StatusOr<bool> Ready();

  // Returns once every wanted byte is on this node and checked.
  absl::Status Wait();

  // Waits, then writes the shards. It writes all of them, from one version, or returns an error
  // and has written nothing. Once the bytes are here, it does not wait for the daemon, whose
  // death does not stop it. Only a GPU's can stop it half-way.
  absl::StatusOr<PullReport> Install();

  // The same, into the staged shards wherever they are now: only `data`, `strides` and
  // `cuda_stream` may differ, unless they were staged for the host.
  absl::StatusOr<PullReport> Install(absl::Span<const Shard> into);

  // These wait too, and write nothing. The first gives the report so far.
  absl::StatusOr<PullReport> Report();

  // The shards have no `data`.
  absl::StatusOr<StagedTensors> List();

  // The shards are dense views of the daemon's memory. They may outlive this and the client, but a
  // forked child lacks them. Writing to one changes it for nobody else. Not for a stage
  // whose destination is on a GPU.
  absl::StatusOr<StagedTensors> Map();

  // For wants that were staged for a GPU. The install counts once all have been read.
  absl::StatusOr<Window> Read(const WindowOptions& options = {});

 private:
  friend class Client;
  friend class Subscription;
  friend class pull::StagedPull;
  explicit Staged(std::unique_ptr<pull::StagedPull> pull);

  std::unique_ptr<pull::StagedPull> pull_;
};

// Has the daemon stage each newest version of a model. It outlasts errors, and restarts of the
// daemon. Use it from one thread at a time.
class Subscription {
 public:
  Subscription(Subscription&&) noexcept;
  Subscription& operator=(Subscription&&) noexcept;
  ~Subscription();

  // The next version, if the whole group has staged one. It is ready to install.
  absl::StatusOr<std::optional<Staged>> Poll();

  // The same, or DEADLINE_EXCEEDED.
  absl::StatusOr<Staged> Wait(absl::Duration timeout = absl::Minutes(5));

 private:
  friend class Client;
  explicit Subscription(std::unique_ptr<pull::Follower> follower);

  std::unique_ptr<pull::Follower> follower_;
};

// Keeps a version from retiring, for everyone, until this is destroyed, its client is closed or its
// daemon stops. Only `rm` takes a pinned version.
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

// A connection to this node's daemon. Thread-safe. If the daemon restarts, the next call connects
// again. A forked child keeps none of its sockets or mappings, and cannot use it, but may connect
// for itself. A call that starts to wait for a job's next run says so on standard error.
class Client {
 public:
  static absl::StatusOr<Client> Connect(const ConnectOptions& options = {});

  Client(Client&&) noexcept;
  Client& operator=(Client&&) noexcept;

  // Calls Close, and prints its error to standard error.
  ~Client();

  // Takes a snapshot of this rank's shards; once it returns they may change. It waits for no other
  // rank, unless they share an FP8 scale. If an earlier push has failed and nobody waited for it,
  // this one is still made, and then returns that error.
  absl::StatusOr<PushHandle> Push(const std::string& model, absl::Span<const Shard> shards,
                                  const PushOptions& options = {});
  absl::StatusOr<PushHandle> Push(const std::string& model, const PreparedShards& shards,
                                  const PushOptions& options = {});

  // The same, for tensors that do not all exist at once.
  absl::StatusOr<PushStream> BeginPush(const std::string& model, const PushOptions& options = {});

  // Starts to fetch a version for `into`, and writes nothing yet. That memory must stay valid
  // until Install returns.
  absl::StatusOr<Staged> Stage(const std::string& model, absl::Span<const Shard> into,
                               const PullOptions& options = {});
  absl::StatusOr<Staged> Stage(const std::string& model, const PreparedShards& into,
                               const PullOptions& options = {});

  // Starts to fetch every tensor of a version, whole, to be mapped or to be listed and installed.
  absl::StatusOr<Staged> StageAll(const std::string& model, const PullOptions& options = {});

  // As Stage and StageAll, for one version after another.
  absl::StatusOr<Subscription> Subscribe(const std::string& model, absl::Span<const Shard> into,
                                         const SubscribeOptions& options = {});
  absl::StatusOr<Subscription> Subscribe(const std::string& model, const PreparedShards& into,
                                         const SubscribeOptions& options = {});
  absl::StatusOr<Subscription> SubscribeAll(const std::string& model,
                                            const SubscribeOptions& options = {});

  // Stage, then Install.
  absl::StatusOr<PullReport> Pull(const std::string& model, absl::Span<const Shard> into,
                                  const PullOptions& options = {});
  absl::StatusOr<PullReport> Pull(const std::string& model, const PreparedShards& into,
                                  const PullOptions& options = {});

  // Waits for a version as Pull does, and lists what it holds.
  absl::StatusOr<VersionContents> Describe(const std::string& model,
                                           const PullOptions& options = {});

  // Returns the names whose bytes differ from that version's, or which it lacks. Each side hashes
  // its own, and no weights move. The shards may be cut in any way.
  absl::StatusOr<std::vector<std::string>> Verify(const std::string& model,
                                                  absl::Span<const Shard> shards,
                                                  const PullOptions& options = {});

  // Those of one model, or of the whole namespace, by name and then oldest first.
  absl::StatusOr<std::vector<VersionInfo>> ListVersions(const std::string& model = "");

  // Waits for a version as Pull does, and pins it.
  absl::StatusOr<Pin> PinVersion(const std::string& model, const PullOptions& options = {});

  absl::StatusOr<std::vector<ReaderInfo>> ListReaders(const std::string& model);

  // Waits until replicas serve that version, or a later one of its run. A timeout says who is late.
  absl::Status WaitInstalled(const std::string& model, uint64_t version,
                             const WaitInstalledOptions& options = {});

  // Removes one version, or else the model, whose numbers may then start again.
  absl::Status Remove(const std::string& model, std::optional<uint64_t> version = {});

  // Waits for pending commits, since leaving aborts them, and returns the first failure that
  // nobody has been told of.
  absl::Status Close(absl::Duration timeout = absl::Minutes(1));

  // The same, for a program that is ending in an error. As a trainer, it has then died.
  absl::Status CloseAfterFailure(absl::Duration timeout = absl::Minutes(1));

 private:
  explicit Client(std::shared_ptr<session::ClientState> state);

  std::shared_ptr<session::ClientState> state_;
};

}  // namespace rdmad
