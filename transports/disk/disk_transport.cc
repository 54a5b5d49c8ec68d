#include "transports/disk/disk_transport.h"

#include <unistd.h>

#include <utility>

#include "absl/strings/str_cat.h"
#include "common/random.h"
#include "common/text.h"
#include "transports/disk/files.h"
#include "transports/source_channel.h"

namespace rdmad::disk {
namespace {

// Grants last a minute or so. Older files are from a daemon that was killed.
constexpr std::chrono::hours kStaleAge(1);

Path GrantPath(const Path& folder, uint64_t key) { return folder / absl::StrCat(absl::Hex(key)); }

void RemoveStaleGrants(const Path& folder) {
  for (const std::string& name : ListNames(folder).value_or(std::vector<std::string>())) {
    if (IsOlderThan(folder / name, kStaleAge)) unlink((folder / name).c_str());
  }
}

// Removes a grant's file when destroyed. A grant may end on any thread and unlink may block, so the
// object is handed to the port's thread to destroy.
class GrantFile final : public Poller::Source {
 public:
  GrantFile(Path path, SegmentRef segment) : path_(std::move(path)), segment_(std::move(segment)) {}
  ~GrantFile() override { unlink(path_.c_str()); }

  int fd() const override { return -1; }
  Poller::Next Step() override { return Poller::Next::kFinished; }

 private:
  const Path path_;
  const SegmentRef segment_;
};

// Unlike other sources this one blocks, so the port gives it a thread of its own.
class FileReads final : public ReadSource {
 public:
  explicit FileReads(Path folder) : ReadSource(kDefaultStallTimeout), folder_(std::move(folder)) {}

  int fd() const override { return -1; }

 private:
  absl::StatusOr<Poller::Next> Advance() override {
    for (; !reads().empty(); FinishOldest()) {
      const Read& read = reads().front();
      const absl::StatusOr<File> file = File::Open(GrantPath(folder_, read.source.key));
      if (!file.ok())
        return Finding::Of(WithContext(file.status(), "the holder wrote it")).ToError();
      RDMAD_RETURN_IF_ERROR(file->ReadAt(read.source.start_bytes, read.target.bytes()));
    }
    return Poller::Next::kFinished;  // The next read wakes it.
  }

  void Quiesce() override {}

  const Path folder_;
};

class DiskPort final : public Port, public std::enable_shared_from_this<DiskPort> {
 public:
  DiskPort(const Path& store, std::unique_ptr<Poller> reader)
      : folder_(store / ".probes"),
        info_{.name = kDiskTransport,
              .link_layer = "shared folder",
              .detail = "the store at " + store.string(),
              .in_store = true,
              .silence = Problem::kStoreNotShared,
              .may_fail_self_test = true},  // A node that only pulls may mount it read-only.
        reader_(std::move(reader)) {
    RemoveStaleGrants(folder_);
  }

  const PortInfo& info() const override { return info_; }

  absl::StatusOr<std::unique_ptr<Channel>> Dial(int /*lanes*/) override {
    return std::make_unique<DiskChannel>(*this);
  }

  absl::StatusOr<Accepted> Accept(const std::string& reader_address) override {
    RDMAD_RETURN_IF_ERROR(CheckAddress(reader_address));
    return Accepted{kDiskTransport};
  }

  absl::StatusOr<Grant> Expose(Slice slice) override {
    const uint64_t key = SecureRandom();
    const Path path = GrantPath(folder_, key);
    RDMAD_RETURN_IF_ERROR(MakeFolders(folder_));
    RDMAD_ASSIGN_OR_RETURN(File file, File::Create(path));
    auto end = [thread = std::weak_ptr(reader_),
                owner = std::make_shared<GrantFile>(path, slice.segment)](void*) mutable {
      if (const std::shared_ptr<Poller> running = thread.lock()) running->Wake(std::move(owner));
    };
    Grant grant = {{.key = key}, {nullptr, std::move(end)}};
    RDMAD_RETURN_IF_ERROR(file.Append(slice.bytes()));
    RDMAD_RETURN_IF_ERROR(file.Sync());
    return grant;
  }

 private:
  class DiskChannel final : public SourceChannel {
   public:
    explicit DiskChannel(DiskPort& port) : SourceChannel(port.shared_from_this()), port_(port) {}

    std::string address() const override { return kDiskTransport; }
    ChannelInfo Inspect() const override { return {"through the store"}; }

    absl::Status Connect(const std::string& holder_address, const std::string& /*host*/) override {
      RDMAD_RETURN_IF_ERROR(CheckAddress(holder_address));
      AddLane(std::make_shared<FileReads>(port_.folder_),
              std::bind_front(&Poller::Wake, port_.reader_.get()));
      return absl::OkStatus();
    }

   private:
    DiskPort& port_;
  };

  static absl::Status CheckAddress(const std::string& address) {
    return address == kDiskTransport ? absl::OkStatus()
                                     : InvalidArgument("the peer's address is not a store's");
  }

  const Path folder_;
  const PortInfo info_;
  const std::shared_ptr<Poller> reader_;
};

class DiskTransport final : public Transport {
 public:
  explicit DiskTransport(Path store) : store_(std::move(store)) {}

  std::string name() const override { return kDiskTransport; }

  absl::StatusOr<std::vector<PortInfo>> Discover() override {
    return std::vector<PortInfo>{{.name = kDiskTransport, .in_store = true}};
  }

  absl::StatusOr<std::shared_ptr<Port>> Open(const std::string& /*port_name*/,
                                             PortFailed /*on_failure*/) override {
    RDMAD_ASSIGN_OR_RETURN(auto reader, Poller::Start("rdmad-disk"));
    return std::make_shared<DiskPort>(store_, std::move(reader));
  }

 private:
  const Path store_;
};

}  // namespace
}  // namespace rdmad::disk

namespace rdmad {

std::unique_ptr<Transport> NewDiskTransport(const std::filesystem::path& store) {
  return std::make_unique<disk::DiskTransport>(store);
}

}  // namespace rdmad
