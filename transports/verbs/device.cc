#include "transports/verbs/device.h"

#include <sys/resource.h>

#include <cerrno>
#include <fstream>
#include <span>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/status.h"
#include "common/units.h"

namespace rdmad::verbs {
namespace {

class DeviceList {
 public:
  static absl::StatusOr<DeviceList> Get(const Library& library) {
    int count = 0;
    ibv_device** devices = library.get_device_list(&count);
    // ENOSYS is a kernel with no RDMA support, which is just one way of having no device.
    if (devices == nullptr && errno != ENOSYS) return ErrnoError(errno, "ibv_get_device_list");
    return DeviceList({devices, library.free_device_list}, static_cast<size_t>(count));
  }

  std::span<ibv_device* const> devices() const { return {list_.get(), count_}; }

 private:
  using List = std::unique_ptr<ibv_device*, void (*)(ibv_device**)>;
  DeviceList(List list, size_t count) : list_(std::move(list)), count_(count) {}

  List list_;
  size_t count_;
};

// A device that does not open is still listed, with one port, so that Open can say what is wrong.
int CountPorts(const Library& library, ibv_device* device) {
  const Handle<ibv_context> context(library.open_device(device), library.close_device);
  ibv_device_attr limits = {};
  if (context == nullptr || library.query_device(context.get(), &limits) != 0) return 1;
  return limits.phys_port_cnt;
}

absl::StatusOr<Handle<ibv_context>> OpenContext(const Library& library, const std::string& name) {
  RDMAD_ASSIGN_OR_RETURN(const DeviceList list, DeviceList::Get(library));
  for (ibv_device* device : list.devices()) {
    if (device->name != name) continue;
    if (device->transport_type == IBV_TRANSPORT_IWARP) {
      return FailedPrecondition(
          "it is an iWARP device, which needs rdma_cm, and this release connects queue pairs "
          "directly; put it in RoCE mode if it has one");
    }
    if (device->transport_type != IBV_TRANSPORT_IB) {
      return FailedPrecondition("it has no RC queue pairs, as on AWS EFA, so verbs cannot use it");
    }
    Handle<ibv_context> context(library.open_device(device), library.close_device);
    if (context == nullptr) {
      return WithAdvice(ErrnoError(errno, "ibv_open_device"),
                        "Check that this user may read and write /dev/infiniband/uverbs*");
    }
    return context;
  }
  return NotFound("libibverbs no longer lists it");
}

std::vector<GidEntry> ReadGidTable(const Device& device) {
  const std::vector<InterfaceAddress> ours = ListInterfaceAddresses();
  std::vector<GidEntry> table;
  for (int index = 0; index < device.port.gid_tbl_len; ++index) {
    ibv_gid raw = {};
    if (device.library->query_gid(device.context.get(), device.port_number, index, &raw) != 0) {
      continue;
    }
    GidEntry entry = {.index = index, .gid = {std::to_array(raw.raw)}};
    if (entry.gid.IsEmpty()) continue;  // Tables have holes, above all in containers.
    std::string type;
    std::getline(std::ifstream(absl::StrCat(device.context->device->ibdev_path, "/ports/",
                                            device.port_number, "/gid_attrs/types/", index)),
                 type);
    entry.roce_v2 = absl::StrContains(type, "v2");
    for (const InterfaceAddress& interface : ours) {
      if (interface.address == entry.gid) entry.prefix_bits = interface.prefix_bits;
    }
    table.push_back(entry);
  }
  return table;
}

absl::StatusOr<GidEntry> ChooseGid(const Device& device) {
  const std::vector<GidEntry> table = ReadGidTable(device);
  if (!device.is_roce() && !table.empty()) return table.front();
  if (const std::optional<GidEntry> chosen = ChooseRoceGid(table)) return *chosen;
  return FailedPrecondition("its GID table is empty; give its network interface an IP address");
}

class EventWatcher final : public Poller::Source {
 public:
  EventWatcher(std::shared_ptr<const Device> device, Transport::PortFailed on_failure)
      : device_(std::move(device)), on_failure_(std::move(on_failure)) {}

  int fd() const override { return device_->context->async_fd; }

  Poller::Next Step() override {
    const Library& library = *device_->library;
    ibv_async_event event = {};
    while (library.get_async_event(device_->context.get(), &event) == 0) {
      const bool fatal = IsFatal(event);
      library.ack_async_event(&event);  // Until this, destroying the event's queue would block.
      if (fatal) on_failure_(Unavailable("event '%s'", library.event_type_str(event.event_type)));
    }
    // A device that is gone leaves its descriptor readable for ever.
    return errno == EAGAIN ? Poller::Next::kReadable : Poller::Next::kFinished;
  }

 private:
  bool IsFatal(const ibv_async_event& event) const {
    switch (event.event_type) {
      case IBV_EVENT_DEVICE_FATAL:
        return true;
      case IBV_EVENT_PORT_ERR:
      case IBV_EVENT_LID_CHANGE:
        return event.element.port_num == device_->port_number;
      case IBV_EVENT_GID_CHANGE: {
        // Every container that starts on the host changes the table; only our choice matters.
        const absl::StatusOr<GidEntry> now = ChooseGid(*device_);
        return !now.ok() || now->index != device_->gid.index || now->gid != device_->gid.gid;
      }
      default:
        return false;
    }
  }

  const std::shared_ptr<const Device> device_;
  const Transport::PortFailed on_failure_;
};

}  // namespace

absl::StatusOr<std::vector<std::string>> ListPorts(const Library& library) {
  RDMAD_ASSIGN_OR_RETURN(const DeviceList list, DeviceList::Get(library));
  std::vector<std::string> names;
  for (ibv_device* device : list.devices()) {
    for (int port = 1, count = CountPorts(library, device); port <= count; ++port) {
      names.push_back(absl::StrCat(device->name, ":", port));
    }
  }
  if (names.empty()) {
    return NotFound(
        "libibverbs lists no RDMA device; if the node has one, load its driver, install "
        "ibverbs-providers, and give a container /dev/infiniband");
  }
  return names;
}

absl::StatusOr<std::shared_ptr<const Device>> Device::Open(std::shared_ptr<const Library> library,
                                                           const std::string& port_name) {
  const size_t colon = port_name.rfind(':');
  int port_number = 0;
  if (!absl::SimpleAtoi(port_name.substr(colon + 1), &port_number)) {
    return InvalidArgument("%s is not DEVICE:PORT", port_name);
  }
  auto device = std::make_shared<Device>();
  device->library = std::move(library);
  device->name = port_name;
  device->port_number = static_cast<uint8_t>(port_number);
  const Library& verbs = *device->library;

  RDMAD_ASSIGN_OR_RETURN(device->context, OpenContext(verbs, port_name.substr(0, colon)));
  ibv_context* context = device->context.get();
  RDMAD_RETURN_IF_ERROR(MakeNonBlocking(context->async_fd));
  if (const int rc = verbs.query_device(context, &device->limits); rc != 0) {
    return ErrnoError(rc, "ibv_query_device");
  }
  if (const int rc = verbs.query_port(context, device->port_number, &device->port); rc != 0) {
    return ErrnoError(rc, "ibv_query_port");
  }
  if (device->port.state != IBV_PORT_ACTIVE) {
    return Unavailable("the port is %s; check its cable, its interface and any subnet manager",
                       verbs.port_state_str(device->port.state));
  }
  RDMAD_ASSIGN_OR_RETURN(device->gid, ChooseGid(*device));
  device->domain = {verbs.alloc_pd(context), verbs.dealloc_pd};
  if (device->domain == nullptr) return ErrnoError(errno, "ibv_alloc_pd");
  return device;
}

PortInfo Device::Describe() const {
  constexpr uint32_t kSoftRoceVendor = 0xFFFFFF;
  constexpr int kInfiniBandPrefixBits = 64;
  PortInfo info = {.name = name, .link_layer = is_roce() ? "Ethernet" : "InfiniBand"};
  if (is_roce()) {
    if (gid.prefix_bits) info.subnet = gid.gid.Subnet(*gid.prefix_bits);
    info.detail = absl::StrFormat("%sRoCE v%d, GID %d (%s)",
                                  limits.vendor_id == kSoftRoceVendor ? "software " : "",
                                  gid.roce_v2 ? 2 : 1, gid.index, gid.gid.ToString());
  } else {
    info.subnet = gid.gid.Subnet(kInfiniBandPrefixBits);
    info.detail = absl::StrCat("InfiniBand, LID ", port.lid);
  }
  absl::StrAppend(&info.detail, ", MTU ", MtuBytes(port.active_mtu));
  return info;
}

absl::StatusOr<std::shared_ptr<MemoryRegion>> MemoryRegion::Register(
    std::shared_ptr<const Device> device, const Segment& segment) {
  const std::string what =
      absl::StrCat("registering ", FormatBytes(segment.size_bytes()), " with ", device->name);
  if (segment.size_bytes() > device->limits.max_mr_size) {
    return ResourceExhausted("%s: the device allows %s at once; push from more ranks", what,
                             FormatBytes(device->limits.max_mr_size));
  }
  const Library& verbs = *device->library;
  Handle<ibv_mr> region(verbs.reg_mr(device->domain.get(), segment.data(), segment.size_bytes(),
                                     IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ),
                        verbs.dereg_mr);
  if (region != nullptr) {
    return std::make_shared<MemoryRegion>(MemoryRegion{std::move(device), std::move(region)});
  }
  const int error = errno;
  rlimit locked = {};
  if ((error != ENOMEM && error != EPERM) || getrlimit(RLIMIT_MEMLOCK, &locked) != 0 ||
      locked.rlim_cur == RLIM_INFINITY) {
    return ErrnoError(error, what);
  }
  return WithAdvice(ErrnoError(error, what),
                    absl::StrCat("The daemon may lock only ", FormatBytes(locked.rlim_cur),
                                 "; start it with `ulimit -l unlimited` or CAP_IPC_LOCK"));
}

std::shared_ptr<Poller::Source> NewEventWatcher(std::shared_ptr<const Device> device,
                                                Transport::PortFailed on_failure) {
  return std::make_shared<EventWatcher>(std::move(device), std::move(on_failure));
}

}  // namespace rdmad::verbs
