#include "transports/finding.h"

#include <algorithm>
#include <array>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"

namespace rdmad {
namespace {

using enum Problem;
using enum Severity;

constexpr const char* kPayloadName = "rdmad/problem";

constexpr const char* kPortNotUsed = "This port is not used.";
constexpr const char* kPairNotUsed =
    "This pair of ports is not used. Others carry its share, or else the next transport does.";
constexpr const char* kEfaNotUsed = "libfabric is not used, so weights take the next transport.";
constexpr const char* kCannotPin =
    "Weights that cannot be registered are copied through a pool that is. Failing that, they take "
    "another port, or else the next transport.";
constexpr const char* kCannotStore =
    "New versions do not reach the store from this node. Earlier ones are unharmed.";
constexpr const char* kRaiseMemlock =
    "Start the daemon with `ulimit -l unlimited`, LimitMEMLOCK=infinity under systemd, or "
    "CAP_IPC_LOCK in a container; limits.conf does not reach running jobs.";
constexpr const char* kStagedOnHost =
    "Weights are staged in host memory, so pushes and installs run at the speed of PCIe.";
constexpr const char* kThroughHost =
    "Between this port and this GPU, weights pass through pinned host memory.";
constexpr const char* kMendPeerToPeer =
    "PCIe ACS or the IOMMU is the likely cause: turn ACS off on the switches and boot with "
    "iommu=pt, or in a virtual machine enable ATS on the NIC.";
constexpr const char* kNothingToFix = "Nothing needs fixing.";

// Codes are public: programs match on them. They are never changed or reused.
constexpr auto kTexts = std::to_array<ProblemText>({
    {kUnexpected, "unexpected", kError, "The port or pair of ports that it names is not used.",
     "Check dmesg and the daemons' logs, and report it with `rdmactl doctor --json`."},

    {kNoRdmaDevice, "no-rdma-device", kWarning, "Weights cross nodes without RDMA, more slowly.",
     "If the node has an RDMA NIC, load its driver, and give a container /dev/infiniband."},
    {kVerbsLibraryMissing, "verbs-library-missing", kError, "No RDMA device can be used.",
     "Install rdma-core: libibverbs1 and ibverbs-providers on Debian and Ubuntu."},
    {kUverbsMissing, "uverbs-missing", kError, kPortNotUsed,
     "Run `modprobe ib_uverbs` on the host."},
    {kDeviceNodeMissing, "device-node-missing", kError, kPortNotUsed,
     "Give the container /dev/infiniband, or request the device from its Kubernetes plugin."},
    {kDeviceNodeDenied, "device-node-denied", kError, kPortNotUsed,
     "Let this user read and write /dev/infiniband/*, and allow them in the device cgroup."},
    {kProviderMissing, "provider-missing", kError, kPortNotUsed,
     "Install ibverbs-providers, a newer rdma-core, or the vendor's own provider library."},
    {kProviderAbiMismatch, "provider-abi-mismatch", kError, kPortNotUsed,
     "Install the vendor's provider library that goes with the host's kernel module."},
    {kSysfsMissing, "sysfs-missing", kWarning,
     "The device's make, speed and partitions are unknown, and so is any bond.",
     "Mount /sys in the container."},
    {kDeviceExcluded, "device-excluded", kNote, kPortNotUsed,
     "Change --devices or --exclude-devices if it should be."},
    {kNoRcQueuePairs, "no-rc-queue-pairs", kError, "The verbs transport cannot use this device.",
     "Allow libfabric in --transports. For other devices than EFA, also set --libfabric-provider."},
    {kUnknownVendor, "unknown-vendor", kNote,
     "It gets the portable subset of verbs, as every device does, and must pass the same tests.",
     kNothingToFix},
    {kSoftwareDevice, "software-device", kNote,
     "The CPU moves the bytes, so its speed says nothing about RDMA hardware.",
     "For speed, use an RDMA NIC, or put tcp first in --transports."},
    {kNoDmaBuf, "no-dma-buf", kNote,
     "Host memory moves at full speed. Libraries that need those features do not work here.",
     kNothingToFix},

    {kPortDown, "port-down", kError, "This port is not used until it is up.",
     "Check its cable, its network interface and any subnet manager."},
    {kNoAddress, "no-address", kError, kPortNotUsed,
     "Give the port's network interface an IP address in the daemon's network namespace."},
    {kGidOverrideInvalid, "gid-override-invalid", kError, kPortNotUsed,
     "Correct --gid-index, or leave it out: indexes differ between ports and between pods."},
    {kGidLinkLocal, "gid-not-routable", kWarning, "It reaches only peers on the same switch.",
     "Give the port's network interface a routable address, and use RoCE v2."},
    {kGidTableSparse, "gid-table-sparse", kNote,
     "A fixed GID index would be wrong here, so the entry was chosen by its type and address.",
     kNothingToFix},
    {kPartitionMissing, "partition-missing", kError, kPortNotUsed,
     "Give --pkey one of the port's keys from 0x8001 up, or have the subnet manager make the port "
     "a full member. NCCL_IB_PKEY is an index into the table, and not a key."},
    {kNcclSettingIgnored, "nccl-setting-ignored", kWarning, "rdmad uses its own default instead.",
     "Correct it, or override it with rdmad's own flag for that setting."},
    {kBond, "bond", kNote,
     "One queue pair travels on one member, so each rail spreads over several.",
     "If `rdmactl bench --peer` shows one member's speed, hash the bond on layer3+4."},
    {kBondDegraded, "bond-degraded", kWarning, "The bond has less than its full bandwidth.",
     "Check the cable and the switch port of the member that is down."},
    {kIwarp, "iwarp", kNote, "It connects through rdma_cm, and reaches only other iWARP ports.",
     "Nothing needs fixing, if every node is in this mode. On eRDMA, the erdma module's "
     "compat_mode=1 gives RoCE instead."},
    {kRdmaCmMissing, "rdma-cm-missing", kError, kPortNotUsed,
     "Install librdmacm1, run `modprobe rdma_ucm`, and give a container /dev/infiniband/rdma_cm. "
     "On eRDMA, the erdma module's compat_mode=1 needs none of these."},
    {kSelfTestFailed, "self-test-failed", kError, "This port is not used until it passes.",
     "Check dmesg, and that the driver, the firmware and rdma-core go together."},
    {kUnproved, "unproved", kWarning, "It is used only if a test transfer from a peer passes.",
     "Run `rdmactl doctor --peer NODE` to decide."},
    {kDriverHung, "driver-hung", kError, kPortNotUsed, "Check dmesg, and reload the driver."},
    {kDeviceEvent, "device-event", kError, "The port is opened and proved again.",
     "If it recurs, check dmesg, the cable and the switch."},

    {kMemlockLow, "memlock-low", kError, kCannotPin, kRaiseMemlock},
    {kMemlockTight, "memlock-tight", kWarning,
     "Once the limit is reached, weights take fewer ports, or are copied through a pool.",
     kRaiseMemlock},
    {kRegistrationSplit, "registration-split", kNote,
     "Larger segments are registered in several regions, and reads are split between them.",
     kNothingToFix},
    {kNicFull, "nic-full", kWarning,
     "What does not fit is copied through a registered pool. It stays on RDMA, and is slower.",
     "Use Linux 6.1 or later, with transparent huge pages built in and shmem_enabled not set to "
     "deny: a huge page takes one entry instead of 512."},
    {kTooManyRegistrations, "too-many-registrations", kError, kCannotPin,
     "Stop other programs that use the NIC."},
    {kRegistrationFailed, "registration-failed", kError, kCannotPin, "Check dmesg."},

    {kEfa, "efa", kNote, "EFA has no RC queue pairs, so libfabric drives it instead of verbs.",
     kNothingToFix},
    {kLibfabricMissing, "libfabric-missing", kError, kEfaNotUsed,
     "Install libfabric 1.17 or later. For EFA, use AWS's installer, and put /opt/amazon/efa/lib "
     "on LD_LIBRARY_PATH."},
    {kLibfabricProviderMissing, "libfabric-provider-missing", kError, kEfaNotUsed,
     "Install a libfabric that has the provider, as AWS's has efa, and check that FI_PROVIDER "
     "does not leave it out."},
    {kLibfabricEnvironment, "libfabric-environment", kWarning,
     "It would make the provider abort, so the daemon ignores it.",
     "Unset the variable, since it will abort other programs."},
    {kLibfabricAborted, "libfabric-aborted", kError, kEfaNotUsed,
     "Unset the FI_* variable that the message names, or upgrade libfabric."},
    {kLibfabricSlow, "libfabric-slow", kError, "libfabric is not used until the child has ended.",
     "Wait, since the port is tried again. If this lasts, check dmesg."},
    {kReadsEmulated, "reads-emulated", kError, kEfaNotUsed,
     "Use an instance type with RDMA read, such as p4d or p5, and do not set "
     "FI_EFA_USE_DEVICE_RDMA=0. To accept TCP, start rdmad with --transports tcp."},
    {kReadsUncounted, "reads-uncounted", kWarning,
     "Reads may be travelling as messages, which is slower and costs the holder CPU time.",
     "Use one instance type at both ends. To use TCP, start rdmad with --transports tcp."},
    {kEfaUnreachable, "efa-unreachable", kError, kPairNotUsed,
     "The security group must allow all traffic to and from itself, by its own ID. The nodes must "
     "share a zone and a VPC. P4d, P4de and DL1 do not reach other instance families."},

    {kPeerLacksTransport, "peer-lacks-transport", kWarning, "Weights take the next transport.",
     "Run `rdmactl doctor` on that node, and compare its --transports and --store."},
    {kLinkLayerMismatch, "link-layer-mismatch", kWarning,
     "Unlike ports cannot talk, so they are never paired.",
     "If they should talk, put both in the same mode, with the same --rdma-cm and GID type."},
    {kNoArpReply, "no-arp-reply", kError, kPairNotUsed,
     "Between two rails of a rail-only fabric this is normal. Otherwise check the subnets, the "
     "VLAN and the routes of both interfaces."},
    {kNoRoute, "no-route", kError, kPairNotUsed,
     "Add a route to the peer's address through this port's interface."},
    {kAddressFamilyMismatch, "address-family-mismatch", kError, kPairNotUsed,
     "Give both interfaces IPv4 addresses, or choose GIDs of one family with --gid-index."},
    {kGidUnusable, "gid-unusable", kError, kPairNotUsed,
     "Leave out --gid-index, or give one whose address is in the daemon's network namespace."},
    {kPartitionMismatch, "partition-mismatch", kError, kPairNotUsed,
     "Give both nodes the same --pkey, or have the subnet manager put both ports in one "
     "partition."},
    {kConnectionRejected, "connection-rejected", kError, kPairNotUsed,
     "Give both interfaces the same MTU, and check the firewall and the peer's log."},
    {kNoResponse, "no-response", kError, kPairNotUsed,
     "Check that the peer is up, and that the fabric carries this MTU, class and level. Where only "
     "one RoCE version passes, choose it with --gid-index."},
    {kMtuMismatch, "mtu-mismatch", kWarning, "Both ends use the smaller MTU, which is slower.",
     "Give both interfaces an MTU of at least 4200."},
    {kSlowPort, "slow-port", kNote,
     "It is probably a management NIC, and is used only if no faster port works.",
     "To silence this, leave it out with --exclude-devices."},
    {kStoragePort, "storage-port", kNote,
     "It probably leads to the storage network, and is used only if no other port works.",
     "To use it, leave the others out with --devices. To silence this, use --exclude-devices."},
    {kCorruptData, "corrupt-data", kError,
     "Nothing damaged is installed. The bytes are fetched again another way.",
     "If it recurs, check the cables, the NICs' error counters and the memory of both nodes."},
    {kDataPortUnreachable, "data-port-unreachable", kError,
     "TCP is not used, so weights take the store if there is one.",
     "If a firewall is in the way, fix the port with --data-port on that node, and open it."},
    {kTlsFailed, "tls-failed", kError,
     "TCP is not used, in clear or otherwise, so weights take the store if there is one.",
     "Check both nodes' certificates and clocks, and that nothing between them alters the "
     "connection."},
    {kCannotEncrypt, "cannot-encrypt", kNote, "Weights take TCP under TLS, which is slower.",
     "To use RDMA, in clear, start every node with --encrypt tcp."},

    {kWrongNode, "wrong-node", kError, kPairNotUsed,
     "Give each node's ports addresses of their own. Behind NAT, forward --data-port to the same "
     "daemon as the port of --listen."},
    {kAddressUnreachable, "address-unreachable", kError,
     "Those nodes cannot pull what is pushed on this one.",
     "Open that port to the other nodes, or correct --advertise. With --listen 0.0.0.0:PORT and no "
     "--advertise, rdmad finds its address itself."},
    {kPeerUnreachable, "peer-unreachable", kError, "Nothing can be pulled from that node.",
     "Run `rdmactl status` on that node, and check its address and the firewalls on the way."},

    {kStoreUnwritable, "store-unwritable", kError, kCannotStore,
     "Make --store a folder that the daemon's user can write, on a file system mounted "
     "read-write."},
    {kStoreFull, "store-full", kError, kCannotStore,
     "Free space or raise the quota. The store needs room for one more version than --keep."},
    {kStoreNotShared, "store-not-shared", kError, "Weights cannot pass through the store.",
     "Mount one folder on both nodes, readable by both daemons, and give each its path as "
     "--store."},
    {kStoreDamaged, "store-damaged", kError, "Nothing of that version is installed from the store.",
     "Pull another version, or push this one again under a new number. `rdmactl rm` removes it."},
    {kStoreTooNew, "store-too-new", kError, "That version is neither read nor removed.",
     "Upgrade rdmad on this node."},
    {kStoreTaken, "store-taken", kError,
     "This node neither restores from the store nor changes it.",
     "Give each cluster that shares a store its own --cluster, and restart these daemons."},

    {kGpuUnavailable, "gpu-unavailable", kWarning, kStagedOnHost,
     "Let the daemon see every GPU: give it libcuda and /dev/nvidia*, and no "
     "CUDA_VISIBLE_DEVICES."},
    {kGpuExclusive, "gpu-exclusive", kWarning, kStagedOnHost,
     "Run `nvidia-smi --compute-mode=DEFAULT`, or give the daemon --gpu-memory 0."},
    {kGpuFull, "gpu-full", kNote, "What does not fit on the GPU is staged in pinned host memory.",
     "For a shorter stall or pause, leave more of the GPU free, and raise --gpu-memory."},
    {kGpuFailed, "gpu-failed", kError,
     "New weights are staged in host memory, and those already on that GPU cannot be pulled.",
     "Look for Xid errors in dmesg, check the driver's release, and restart the daemon."},
    {kGpuUnpinned, "gpu-unpinned", kWarning,
     "Weights in host memory take one more copy on their way to or from the GPU.",
     "Look in dmesg for why the driver refuses to pin shared memory."},
    {kGpuFar, "gpu-far", kNote, kThroughHost,
     "Nothing needs fixing if the GPU has a nearer NIC; otherwise leave one in --devices."},
    {kPeermem, "peermem", kNote, "GPUDirect works, through nvidia_peermem instead of dma-buf.",
     kNothingToFix},
    {kGpuDirectUnavailable, "gpudirect-unavailable", kWarning, kThroughHost,
     "Use NVIDIA's open kernel module on Linux 5.12 or later, or run `modprobe nvidia_peermem`."},
    {kGpuDirectBroken, "gpudirect-broken", kWarning, kThroughHost, kMendPeerToPeer},
    {kGpuDirectCorrupt, "gpudirect-corrupt", kWarning, kThroughHost, kMendPeerToPeer},
});

constexpr bool ListsEveryProblemInOrder() {
  for (size_t i = 0; i < kTexts.size(); ++i) {
    if (static_cast<size_t>(kTexts[i].problem) != i) return false;
  }
  return kTexts.back().problem == kGpuDirectCorrupt;
}
static_assert(ListsEveryProblemInOrder());

}  // namespace

const ProblemText& TextOf(Problem problem) { return kTexts.at(static_cast<size_t>(problem)); }

Problem ProblemWithCode(absl::string_view code) {
  const auto* found = std::ranges::find(kTexts, code, &ProblemText::code);
  return found == kTexts.end() ? kUnexpected : found->problem;
}

absl::Status Diagnose(Problem problem, absl::Status error) {
  if (problem != kUnexpected && !error.GetPayload(kPayloadName)) {
    error.SetPayload(kPayloadName, absl::Cord(TextOf(problem).code));
  }
  return error;
}

Finding Finding::Of(const absl::Status& error) {
  const std::string code(error.GetPayload(kPayloadName).value_or(absl::Cord()));
  return {ProblemWithCode(code), std::string(error.message())};
}

absl::Status Finding::ToError() const { return Diagnose(problem, absl::UnavailableError(message)); }

Finding ExplainGpuRefusal(const absl::Status& error) {
  return Finding::Of(Diagnose(absl::IsResourceExhausted(error) ? kGpuFull : kGpuFailed, error));
}

std::string Finding::ToString() const {
  if (problem == kUnexpected) return message + ".";
  return absl::StrCat(message, ". ", TextOf(problem).fix, " [", TextOf(problem).code, "]");
}

}  // namespace rdmad
