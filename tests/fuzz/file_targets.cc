// Files that users, the store and the kernel provide.
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/rdmactl/checkpoint.h"
#include "common/check.h"
#include "common/pem.h"
#include "daemon/archive/folder.h"
#include "daemon/config/toml_file.h"
#include "kernels/checksum.h"
#include "kernels/safetensors.h"
#include "tests/fuzz/targets.h"
#include "tests/support/daemon_names.h"
#include "transports/discovery/sysfs.h"

namespace rdmad::test {
namespace {

namespace fs = std::filesystem;

class ScratchFolder {
 public:
  ScratchFolder() { RDMAD_CHECK(mkdtemp(path_.data()) != nullptr); }
  ~ScratchFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }
  std::string Write(const std::string& name, absl::string_view bytes) const {
    const fs::path file = fs::path(path_) / name;
    fs::create_directories(file.parent_path());
    std::ofstream(file, std::ios::binary) << bytes;
    return file;
  }

 private:
  std::string path_ = fs::temp_directory_path() / "rdmad-fuzz-XXXXXX";
};

std::string ReadFile(const fs::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return std::move(bytes).str();
}

void ReadConfig(const std::string& text) {
  ReadTomlFile(ScratchFolder().Write("rdmad.toml", text)).IgnoreError();
}

std::vector<std::string> ConfigSeeds() {
  return {"\xEF\xBB\xBFkeep = 3\r\nhost_memory = \"8 GiB\"\ndevices = ['a', 'b']\npersist = true"};
}

// A safetensors file, and perhaps an index.
void OpenCheckpoint(const std::string& input) {
  const std::vector<absl::string_view> files = absl::StrSplit(input, kFuzzSeparator);
  const ScratchFolder folder;
  folder.Write("a.safetensors", files[0]);
  if (files.size() > 1) folder.Write("model.safetensors.index.json", files[1]);
  const absl::StatusOr<ctl::Checkpoint> checkpoint = ctl::Checkpoint::Open(folder.path());
  if (!checkpoint.ok()) return;
  for (const ctl::Checkpoint::Tensor& tensor : checkpoint->tensors) {
    for (const auto& [box, data] : tensor.chunks) {
      const Mapping& file = checkpoint->mappings.at(0);
      const uint64_t size = ByteCount(tensor.dtype, box);
      RDMAD_CHECK(size == 0 || (data >= file.data() && size <= file.size_bytes() &&
                                data + size <= file.data() + file.size_bytes()));
    }
  }
}

std::vector<std::string> CheckpointSeeds() {
  const auto lay_out = [](SafetensorsHeader header) {
    return LayOutSafetensors(header).value() + std::string(24, 'x');
  };
  const std::vector<StoredTensor> tensors = {{"w", DType::kBF16, {3, 4}}};
  const std::string plain = lay_out({tensors, {{"format", "pt"}}});
  return {
      plain, absl::StrCat(plain, kFuzzSeparator, R"({"weight_map": {"w": "a.safetensors"}})"),
      lay_out({tensors,
               {{kDcpSharding, R"({"w": {"saved_offsets": [0, 0], "global_shape": [3, 4]}})"}}})};
}

// As it is, and with its checksum mended, which no mutation could do.
void ReadStore(const std::string& input) {
  std::string mended = input;
  if (const size_t sum = input.find('\n') + 1; sum != 0 && input.size() >= sum + sizeof(uint64_t)) {
    const uint64_t checksum = Checksum(std::as_bytes(std::span(input)).subspan(sum + 8));
    mended.replace(sum, sizeof(checksum), reinterpret_cast<const char*>(&checksum),
                   sizeof(checksum));
  }
  const ScratchFolder model;
  model.Write("version-1-4f5a077966e1936d/version.rdmad", mended);
  model.Write("version-2-4f5a077966e1936d/version.rdmad", input);
  model.Write(archive::PartRecordName(0), mended);
  if (!input.empty()) model.Write(archive::Escape(input.substr(0, 40)) + "/file", "");
  RDMAD_CHECK(archive::ListEntries(model.path()).ok());
  archive::ReadPartRecord(model.path(), 0).IgnoreError();
}

std::vector<std::string> StoreSeeds() {
  std::vector<std::string> seeds = {"version-1-4f5a077966e1936d"};
  for (const fs::path& file : fs::recursive_directory_iterator(RDMAD_STORE_FIXTURE)) {
    if (file.extension() == ".rdmad") seeds.push_back(ReadFile(file));
  }
  return seeds;
}

void ReadPem(const std::string& text) {
  ParseCertificates(text, kCertificateFile).IgnoreError();
  ParsePrivateKey(text, kKeyFile).IgnoreError();
}

std::vector<std::string> PemSeeds() {
  return {"-----BEGIN CERTIFICATE-----\nMAA=\n-----END CERTIFICATE-----\n"};
}

// Every attribute has the same text.
void ReadSysfs(const std::string& text) {
  const ScratchFolder root;
  for (const char* attribute : {"node_type", "fw_ver", "device/vendor", "device/numa_node",
                                "ports/1/rate", "ports/1/link_layer"}) {
    root.Write(absl::StrCat("class/infiniband/nic/", attribute), text);
  }
  root.Write("class/net/bond0/bonding/slaves", text);
  setenv("SYSFS_PATH", root.path().c_str(), 1);  // NOLINT(concurrency-mt-unsafe): one thread.
  RDMAD_CHECK(ListSysfsDevices().at(0).ports.size() == 1);
  FindBond("bond0");
}

std::vector<std::string> SysfsSeeds() { return {"1: CA\n", "400 Gb/sec (4X NDR)\n", "0x15b3\n"}; }

constexpr auto kFileTargets = std::to_array<FuzzTarget>({
    {"config_file", ReadConfig, ConfigSeeds},
    {"checkpoint", OpenCheckpoint, CheckpointSeeds},
    {"store", ReadStore, StoreSeeds},
    {"pem", ReadPem, PemSeeds},
    {"sysfs", ReadSysfs, SysfsSeeds},
});

}  // namespace

std::span<const FuzzTarget> FileTargets() { return kFileTargets; }

}  // namespace rdmad::test
