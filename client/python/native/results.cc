#include "client/python/native/results.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "kernels/box.h"
#include "rdmad/client.h"

namespace rdmad::python {
namespace {

using HeldTensors = Held<StagedTensors>;

void BindReport(nb::module_& module) {
  using Route = PullReport::Route;
  nb::class_<Route>(module, "Route")
      .def_ro("node", &Route::node)
      .def_ro("transport", &Route::transport)
      .def_ro("reason", &Route::reason)
      .def_ro("fallback_cause", &Route::fallback_cause);
  const auto identity = [](const NameList& names) {
    return names.empty() ? 0 : reinterpret_cast<uintptr_t>(&*names.begin());
  };
  nb::class_<NameList>(module, "NameList")
      .def("__hash__", identity)
      .def("__eq__",
           [identity](const NameList& a, const NameList& b) { return identity(a) == identity(b); })
      .def("read", [](const NameList& names) { return std::vector(names.begin(), names.end()); });
  nb::class_<PullReport>(module, "Report")
      .def_ro("version", &PullReport::version)
      .def_ro("run", &PullReport::run)
      .def_ro("bytes", &PullReport::bytes)
      .def_ro("bytes_by_transport", &PullReport::bytes_by_transport)
      .def_ro("wire_bytes", &PullReport::wire_bytes)
      .def_ro("routes", &PullReport::routes)
      .def_ro("seconds", &PullReport::seconds)
      .def_ro("transfer_seconds", &PullReport::transfer_seconds)
      .def_ro("install_seconds", &PullReport::install_seconds)
      .def_ro("missing", &PullReport::missing)
      .def_prop_ro("unread", [](const PullReport& report) { return report.unread; })
      .def_ro("passed_over", &PullReport::passed_over)
      .def_ro("host_staging", &PullReport::host_staging)
      .def_ro("host_staging_is_planned", &PullReport::host_staging_is_planned)
      .def_ro("gpu_bytes", &PullReport::gpu_bytes);
}

void BindVersions(nb::module_& module) {
  nb::class_<VersionInfo>(module, "VersionInfo")
      .def_ro("model", &VersionInfo::model)
      .def_ro("version", &VersionInfo::version)
      .def_ro("run", &VersionInfo::run)
      .def_ro("bytes", &VersionInfo::bytes)
      .def_ro("fetching", &VersionInfo::fetching)
      .def_ro("age_seconds", &VersionInfo::age_seconds)
      .def_ro("pinned", &VersionInfo::pinned);
  nb::class_<ReaderInfo>(module, "Reader")
      .def_ro("node", &ReaderInfo::node)
      .def_ro("client", &ReaderInfo::client)
      .def_ro("group", &ReaderInfo::group)
      .def_ro("rank", &ReaderInfo::rank)
      .def_ro("run", &ReaderInfo::run)
      .def_ro("version", &ReaderInfo::version)
      .def_ro("age_seconds", &ReaderInfo::age_seconds);
  nb::class_<VersionContents>(module, "Contents")
      .def_ro("version", &VersionContents::version)
      .def_ro("run", &VersionContents::run)
      .def_ro("aliases", &VersionContents::aliases)
      .def_ro("metadata", &VersionContents::metadata)
      .def("tensors", [](const VersionContents& contents) {
        nb::list listed;
        for (const auto& [name, dtype, shape] : contents.tensors)
          listed.append(nb::make_tuple(name, dtype, shape));
        return listed;
      });
}

nb::list ListShards(const HeldTensors& tensors) {
  nb::list listed;
  for (const Shard& shard : tensors->shards) {
    listed.append(nb::make_tuple(shard.name, shard.dtype, shard.shape));
  }
  return listed;
}

// The view keeps `tensors` alive, and so the loan of the staged memory.
auto ViewShard(const nb::pointer_and_handle<HeldTensors>& tensors, size_t index) {
  const Shard& shard = (*tensors.p)->shards.at(index);
  const size_t size = ByteCount(shard.dtype, Box::Whole(shard.shape));
  return nb::ndarray<nb::memview, uint8_t>(shard.data, {size}, tensors.h);
}

// Like ViewShard, for a shard on a GPU. The result is a DLPack capsule of its bytes.
auto ExportShard(const nb::pointer_and_handle<HeldTensors>& tensors, size_t index) {
  const Shard& shard = (*tensors.p)->shards.at(index);
  const size_t size = ByteCount(shard.dtype, Box::Whole(shard.shape));
  return nb::ndarray<uint8_t>(shard.data, {size}, tensors.h, {}, nb::dtype<uint8_t>(),
                              nb::device::cuda::value, shard.cuda_device.value());
}

}  // namespace

void BindResults(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "DType");
  for (int i = 0; i <= static_cast<int>(DType::kF4); ++i) {
    dtypes.value(std::string(DTypeName(static_cast<DType>(i))).c_str(), static_cast<DType>(i));
  }
  BindReport(module);
  BindVersions(module);
  nb::class_<HeldTensors>(module, "StagedTensors")
      .def("shards", ListShards)
      .def("aliases", [](const HeldTensors& tensors) { return tensors->aliases; })
      .def("view", ViewShard)
      .def("export", ExportShard);
}

}  // namespace rdmad::python
