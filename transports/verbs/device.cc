#include "transports/verbs/device.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "transports/pin_ledger.h"
#include "transports/verbs/port_description.h"

namespace rdmad::verbs {
namespace {

constexpr int kMaxReadsOnTheWire = 128;
constexpr int kMaxGidIndex = UINT8_MAX;  // An address handle has eight bits for it.

// Returns nullopt for an empty slot. GID tables have holes, especially in containers.
std::optional<GidEntry> ReadGid(const Device& device, int index) {
  const Library& verbs = *device.library;
  const auto attribute = [&](const char* kind) {
    return ReadPortAttribute(device.device_name, device.port_number,
                             absl::StrCat("gid_attrs/", kind, "/", index));
  };
  ibv_gid_entry raw = {};
  if (verbs.query_gid_ex != nullptr) {
    if (verbs.query_gid_ex(device.context.get(), device.port_number, index, &raw, /*flags=*/0,
                           sizeof(raw)) != 0) {
      return std::nullopt;
    }
  } else {
    if (verbs.query_gid(device.context.get(), device.port_number, index, &raw.gid) != 0) {
      return std::nullopt;
    }
    if (!absl::StrContains(attribute("types"), "v1")) raw.gid_type = IBV_GID_TYPE_ROCE_V2;
  }
  const Gid gid = {std::to_array(raw.gid.raw)};
  if (gid.IsEmpty()) return std::nullopt;
  return GidEntry{.index = index,
                  .gid = gid,
                  .roce_v2 = raw.gid_type == IBV_GID_TYPE_ROCE_V2,
                  .interface = attribute("ndevs")};
}

std::vector<GidEntry> ReadGidTable(const Device& device) {
  const std::vector<InterfaceAddress> ours = ListInterfaceAddresses();
  std::vector<GidEntry> table;
  for (int index = 0; index < std::min(device.port.gid_tbl_len, kMaxGidIndex + 1); ++index) {
    std::optional<GidEntry> entry = ReadGid(device, index);
    if (!entry) continue;
    for (const InterfaceAddress& own : ours) {
      if (own.address == entry->gid) entry->prefix_bits = own.prefix_bits;
    }
    table.push_back(*std::move(entry));
  }
  return table;
}

// Through rdma_cm, the partition is that of the IPoIB interface that has the address.
bool IsInChosenPartition(const Device& device, const rdma_cm_id& id) {
  const uint16_t key = be16toh(id.route.addr.addr.ibaddr.pkey) | kFullMember;
  return !device.is_infiniband() || std::ranges::count(device.partitions, key, &Partition::key) > 0;
}

// An iWARP port's GID holds no IP address, so try each local address until one binds to this port.
absl::Status BindListener(Device& device) {
  RDMAD_ASSIGN_OR_RETURN(const auto library, CmLibrary::Load());
  RDMAD_ASSIGN_OR_RETURN(const auto channel, CmChannel::Open(library));
  RDMAD_ASSIGN_OR_RETURN(device.parking, CmChannel::Open(library));
  std::vector<InterfaceAddress> candidates = ListInterfaceAddresses();
  std::erase_if(candidates, [](const InterfaceAddress& own) { return own.address.IsLinkLocal(); });
  std::ranges::stable_sort(candidates, std::greater(), [&](const InterfaceAddress& own) {
    return std::pair(own.address == device.gid.gid, own.address.IsIpv4());
  });
  for (const InterfaceAddress& candidate : candidates) {
    RDMAD_ASSIGN_OR_RETURN(std::unique_ptr<CmId> listener, CmId::Create(channel));
    rdma_cm_id* id = listener->get();
    if (library->bind_addr(id, candidate.address.WithPort(0).get()) != 0 || id->verbs == nullptr ||
        id->verbs->device->name != device.device_name || id->port_num != device.port_number ||
        !IsInChosenPartition(device, *id)) {
      continue;
    }
    device.listener = std::move(listener);
    device.cm_address = candidate;
    return absl::OkStatus();
  }
  const std::string where =
      device.is_infiniband() ? " in partition " + ListKeys(KeysOf(device.partitions)) : "";
  return Diagnose(Problem::kNoAddress,
                  Unavailable("rdma_bind_addr leads to it from no address%s", where));
}

absl::StatusOr<std::shared_ptr<const Domain>> MakeDomain(const Device& device) {
  auto domain = std::make_shared<Domain>();
  domain->library = device.library;
  domain->context = device.context;
  ibv_context* home = device.context.get();
  if (device.listener != nullptr) {
    RDMAD_ASSIGN_OR_RETURN(domain->anchor, CmId::Create(device.parking));
    if (domain->anchor->library()->bind_addr(domain->anchor->get(),
                                             device.cm_address.address.WithPort(0).get()) != 0) {
      return ErrnoError(errno, "rdma_bind_addr");
    }
    home = device.listener->get()->verbs;
  }
  domain->pd = {device.library->alloc_pd(home), device.library->dealloc_pd};
  if (domain->pd == nullptr) return ErrnoError(errno, "ibv_alloc_pd");

  domain->access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ;
  // On iWARP, a read's response is a write.
  if (device.is_iwarp()) domain->access |= IBV_ACCESS_REMOTE_WRITE;
  if (device.relaxes_ordering()) domain->access |= IBV_ACCESS_RELAXED_ORDERING;
  return domain;
}

absl::Status MakeSharedQueues(Device& device) {
  const Library& verbs = *device.library;
  ibv_context* home = device.domain->pd->context;
  device.completions = {verbs.create_comp_channel(home), verbs.destroy_comp_channel};
  if (device.completions == nullptr) return ErrnoError(errno, "ibv_create_comp_channel");
  RDMAD_RETURN_IF_ERROR(MakeNonBlocking(device.completions->fd));
  device.holders_cq = {verbs.create_cq(home, /*cqe=*/1, nullptr, nullptr, /*comp_vector=*/0),
                       verbs.destroy_cq};
  return device.holders_cq ? absl::OkStatus() : ExplainQueueFailure(errno, "ibv_create_cq");
}

uint8_t ClampDepth(int device_limit) {
  return static_cast<uint8_t>(std::clamp(device_limit, 1, kMaxReadsOnTheWire));
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Device>> Device::Open(std::shared_ptr<const Library> library,
                                                           const RdmaPort& found,
                                                           const DeviceSettings& settings,
                                                           std::shared_ptr<const Domain> kept) {
  auto device = std::make_shared<Device>();
  device->library = std::move(library);
  device->settings = settings;
  device->device_name = found.device;
  device->port_number = static_cast<uint8_t>(found.number);
  device->info = found.info;

  if (kept != nullptr) {
    device->context = kept->context;
  } else {
    RDMAD_ASSIGN_OR_RETURN(device->context, OpenContext(*device->library, found.device));
    RDMAD_RETURN_IF_ERROR(MakeNonBlocking(device->context->async_fd));
  }
  if (const int rc = device->library->query_device(device->context.get(), &device->limits);
      rc != 0) {
    return ErrnoError(rc, "ibv_query_device");
  }
  RDMAD_ASSIGN_OR_RETURN(device->port, device->QueryPort());
  RDMAD_ASSIGN_OR_RETURN(device->gid, device->ChooseGid());
  RDMAD_ASSIGN_OR_RETURN(device->partitions, device->ChoosePartitions());
  if (device->is_iwarp() || settings.prefer_rdma_cm) {
    RDMAD_RETURN_IF_ERROR(WithContext(BindListener(*device), device->is_iwarp()
                                                                 ? "as iWARP it needs rdma_cm"
                                                                 : "with --rdma-cm"));
  }
  RDMAD_ASSIGN_OR_RETURN(device->domain, kept != nullptr ? std::move(kept) : MakeDomain(*device));
  RDMAD_RETURN_IF_ERROR(MakeSharedQueues(*device));
  DescribePort(*device, *found.family, ReadGidTable(*device), device->info);
  return device;
}

absl::StatusOr<ibv_port_attr> Device::QueryPort() const {
  ibv_port_attr now = {};
  if (const int rc = library->query_port(context.get(), port_number, &now); rc != 0) {
    return ErrnoError(rc, "ibv_query_port");
  }
  if (now.state == IBV_PORT_ACTIVE) return now;
  return Diagnose(Problem::kPortDown,
                  Unavailable("the port is %s", library->port_state_str(now.state)));
}

absl::StatusOr<GidEntry> Device::ChooseGid() const {
  if (is_iwarp()) return GidEntry();
  const std::vector<GidEntry> table = ReadGidTable(*this);
  if (settings.gid_index) {
    const auto chosen = std::ranges::find(table, *settings.gid_index, &GidEntry::index);
    if (chosen != table.end()) return *chosen;
    return Diagnose(Problem::kGidOverrideInvalid,
                    Unavailable("GID %d is empty, or beyond the table, which has %s",
                                *settings.gid_index, ListGids(table)));
  }
  if (!is_roce() && !table.empty()) return table.front();
  if (const std::optional<GidEntry> chosen = ChooseRoceGid(table)) return *chosen;
  return Diagnose(Problem::kNoAddress, Unavailable("its GID table is empty"));
}

absl::StatusOr<std::vector<Partition>> Device::ChoosePartitions() const {
  std::vector<uint16_t> table;
  for (int index = 0; is_infiniband() && index < port.pkey_tbl_len; ++index) {
    __be16 key = 0;
    if (library->query_pkey(context.get(), port_number, index, &key) != 0) break;
    table.push_back(be16toh(key));
  }
  // Ethernet has no partitions, and without sysfs there is no way to read the table.
  if (table.empty()) return std::vector{Partition()};
  return verbs::ChoosePartitions(table, settings.tuning);
}

std::optional<uint8_t> Device::traffic_class() const {
  return is_infiniband() ? std::nullopt : settings.tuning.traffic_class.value;
}

bool Device::relaxes_ordering() const {
  return library->knows_relaxed_ordering && settings.tuning.relaxed_ordering.value.value_or(true);
}

uint8_t Device::initiator_depth() const { return ClampDepth(limits.max_qp_init_rd_atom); }
uint8_t Device::responder_depth() const { return ClampDepth(limits.max_qp_rd_atom); }

}  // namespace rdmad::verbs
