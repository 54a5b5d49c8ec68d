#pragma once

#include <rdma/fabric.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace rdmad::libfabric {

inline constexpr const char* kEfa = "efa";

inline constexpr uint32_t kFirstWithDmaBuf = FI_VERSION(1, 20);

using Info = std::shared_ptr<fi_info>;

// libfabric 1.17 or later, loaded at run time. All other calls are inline in its headers.
struct Library {
  static absl::StatusOr<std::shared_ptr<const Library>> Load();

  // One entry for each domain of `provider` that has reliable datagrams and RMA reads.
  absl::StatusOr<std::vector<Info>> ListDomains(const std::string& provider, bool for_gpus) const;

  // Converts `rc`, a negated error number that the call `what` returned.
  absl::Status Error(int64_t rc, absl::string_view what) const;

  std::string DescribeRelease() const;  // "libfabric 2.6"

  decltype(&fi_version) version;
  decltype(&fi_getinfo) getinfo;
  decltype(&fi_dupinfo) dupinfo;
  decltype(&fi_freeinfo) freeinfo;
  decltype(&fi_fabric) fabric;
  decltype(&fi_strerror) strerror;
};

struct Close {
  template <typename T>
  void operator()(T* object) const {
    fi_close(&object->fid);
  }
};

// Owns one libfabric object. Declare a parent's handle before its children's.
template <typename T>
using Handle = std::unique_ptr<T, Close>;

}  // namespace rdmad::libfabric
