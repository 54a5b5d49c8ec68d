#include "transports/discovery/sysfs.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <string_view>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "common/environment.h"

namespace rdmad {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kLowerLink = "lower_";
constexpr int kMaxStackedInterfaces = 8;  // As in the kernel.

fs::path Root() {
  const std::string root = GetVariable("SYSFS_PATH");
  return root.empty() ? "/sys" : root;
}

fs::path ClassFolder(const char* name) { return Root() / "class" / name; }

std::string ReadLine(const fs::path& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return std::string(absl::StripAsciiWhitespace(line));
}

uint32_t ReadHex(const fs::path& path) {
  return static_cast<uint32_t>(std::strtoul(ReadLine(path).c_str(), nullptr, 16));
}

std::vector<std::string> ListNames(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  std::ranges::sort(names, NaturallyBefore);
  return names;
}

SysfsDevice ReadDevice(const std::string& name) {
  const fs::path folder = ClassFolder("infiniband") / name;
  std::error_code ignored;
  SysfsDevice device = {.name = name,
                        .driver = fs::read_symlink(folder / "device/driver", ignored).filename(),
                        .pci_vendor = ReadHex(folder / "device/vendor"),
                        .pci_device = ReadHex(folder / "device/device"),
                        .pci_address = fs::read_symlink(folder / "device", ignored).filename(),
                        .firmware = ReadLine(folder / "fw_ver")};
  const std::string node_type = ReadLine(folder / "node_type");  // "1: CA"
  device.node_type = node_type.substr(node_type.rfind(' ') + 1);
  if (!absl::SimpleAtoi(ReadLine(folder / "device/numa_node"), &device.numa_node)) {
    device.numa_node = -1;
  }
  for (const std::string& number : ListNames(folder / "ports")) {
    const fs::path port_folder = folder / "ports" / number;
    SysfsPort port = {.link_layer = ReadLine(port_folder / "link_layer"),
                      .rated_gbps = std::strtod(ReadLine(port_folder / "rate").c_str(), nullptr)};
    if (absl::SimpleAtoi(number, &port.number)) device.ports.push_back(port);
  }
  return device;
}

Bond ReadBond(const std::string& name) {
  const fs::path net = ClassFolder("net");
  Bond bond = {.name = name,
               .one_at_a_time = ReadLine(net / name / "bonding/mode").starts_with("active-backup")};
  const std::string members = ReadLine(net / name / "bonding/slaves");
  for (const absl::string_view word : absl::StrSplit(members, ' ', absl::SkipEmpty())) {
    const std::string member(word);
    const double megabits = std::strtod(ReadLine(net / member / "speed").c_str(), nullptr);
    bond.members.push_back(
        {member, ReadLine(net / member / "operstate") == "up", std::max(megabits, 0.0) / 1000});
  }
  return bond;
}

}  // namespace

std::vector<SysfsDevice> ListSysfsDevices() {
  std::vector<SysfsDevice> devices;
  for (const std::string& name : ListNames(ClassFolder("infiniband"))) {
    devices.push_back(ReadDevice(name));
  }
  for (const std::string& uverbs : ListNames(ClassFolder("infiniband_verbs"))) {
    const fs::path folder = ClassFolder("infiniband_verbs") / uverbs;
    const auto device = std::ranges::find(devices, ReadLine(folder / "ibdev"), &SysfsDevice::name);
    if (device == devices.end()) continue;
    device->uverbs = uverbs;
    device->abi_version = ReadLine(folder / "abi_version");
  }
  return devices;
}

std::string ReadPortAttribute(const std::string& device, int port, const std::string& attribute) {
  return ReadLine(ClassFolder("infiniband") / device / "ports" / std::to_string(port) / attribute);
}

std::string FindPeermemModule() {
  std::error_code ignored;
  for (const char* name : {"nvidia_peermem", "nv_peer_mem", "efa_nv_peermem"}) {
    if (fs::exists(Root() / "module" / name, ignored)) return name;
  }
  return {};
}

std::optional<Bond> FindBond(const std::string& interface) {
  std::string name = interface;
  for (int depth = 0; depth < kMaxStackedInterfaces; ++depth) {
    if (Bond bond = ReadBond(name); !bond.members.empty()) return bond;
    std::vector<std::string> lower = ListNames(ClassFolder("net") / name);
    std::erase_if(lower, [](const std::string& link) { return !link.starts_with(kLowerLink); });
    if (lower.size() != 1) break;  // A bridge has many lower links, and none need be the NIC's.
    name = lower.front().substr(kLowerLink.size());
  }
  return std::nullopt;
}

bool NaturallyBefore(const std::string& a, const std::string& b) {
  return strverscmp(a.c_str(), b.c_str()) < 0;
}

}  // namespace rdmad
