// rdmad._core: the Python binding of the C++ client. _core.pyi documents it.

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "client/pull/staged_pull.h"
#include "client/push/aliases.h"
#include "client/python/native/results.h"
#include "client/python/native/shard_list.h"
#include "client/python/native/watch.h"
#include "client/session/keepers.h"
#include "common/version.h"
#include "kernels/tensor_names.h"

namespace rdmad::python {
namespace {

using pull::StagedPull;
using nb::literals::operator""_a;
using Dims = std::vector<int64_t>;

std::map<std::string, std::string> ToTexts(const nb::dict& given) {
  std::map<std::string, std::string> texts;
  for (const auto& [key, value] : given) texts[ToUtf8(key)] = ToUtf8(value);
  return texts;
}

PreparedShards PrepareWants(const nb::list& entries, std::optional<int> device) {
  std::vector<Want> wants;
  for (const nb::handle entry : entries) {
    wants.push_back({ToUtf8(entry[0]), nb::cast<DType>(entry[1]), nb::cast<Dims>(entry[2]),
                     nb::cast<Dims>(entry[3]), nb::cast<Dims>(entry[4])});
  }
  return CallUnlocked([&] { return PreparedShards::Wanting(wants, device); });
}

void BindInputs(nb::module_& module) {
  nb::class_<Stop>(module, "Stop")
      .def(nb::init<>())
      .def("set", &Stop::Set)

      .def("__enter__", &Stop::Enter)
      .def("__exit__", [](const Stop& stop, const nb::args&) { stop.Exit(); });

  nb::enum_<Fp8Scale>(module, "Fp8Scale")
      .value("PER_TENSOR", Fp8Scale::kPerTensor)
      .value("PER_BLOCK", Fp8Scale::kPerBlock);

  nb::class_<ShardList>(module, "ShardList")
      .def(nb::init<bool>(), "writable"_a)
      .def(
          "add",
          [](ShardList& list, const nb::str& name, nb::handle array, Dims global_shape, Dims offset,
             std::optional<std::pair<uintptr_t, uint64_t>> allocation, std::optional<DType> dtype,
             std::optional<DType> cast_to, bool per_rank, bool declare_only, uintptr_t stream,
             std::optional<Fp8Scale> fp8) {
            list.Add(name, array,
                     {std::move(global_shape), std::move(offset), allocation, dtype, cast_to,
                      per_rank, declare_only, stream, fp8});
          },
          "name"_a, "array"_a.none(), "global_shape"_a, "offset"_a, "allocation"_a.none(),
          "dtype"_a.none(), "cast_to"_a.none(), "per_rank"_a, "declare_only"_a, "stream"_a,
          "fp8"_a.none())
      .def("address", [](const ShardList& list) {
        const auto held = std::ranges::find_if(list.shards(), HoldsBytes);
        return held == list.shards().end() ? 0 : reinterpret_cast<uintptr_t>(held->data);
      });

  nb::class_<PreparedShards>(module, "PreparedShards")
      .def("__init__",
           [](PreparedShards* self, const ShardList& list) {
             new (self) PreparedShards(
                 CallUnlocked([&] { return PreparedShards::Create(list.shards()); }));
           })
      .def_static("wanting", PrepareWants, "wants"_a, "device"_a.none())
      .def("installs_prepared", [](const PreparedShards& shards) {
        return pull::Destination::Of(shards)->installs_prepared();
      });

  nb::class_<PushOptions>(module, "PushOptions")
      .def(
          "__init__",
          [](PushOptions* self, std::optional<uint64_t> version, int rank, int world_size,
             const nb::str& run, int keep, const nb::dict& aliases, const nb::dict& metadata,
             double timeout, const nb::str& job, bool publication, bool expect_fp8) {
            new (self) PushOptions{.version = version,
                                   .rank = rank,
                                   .world_size = world_size,
                                   .run = ToUtf8(run),
                                   .keep = keep,
                                   .aliases = ToTexts(aliases),
                                   .metadata = ToTexts(metadata),
                                   .timeout = absl::Seconds(timeout),
                                   .job = ToUtf8(job),
                                   .publication = publication,
                                   .expect_fp8 = expect_fp8};
          },
          "version"_a.none(), "rank"_a, "world_size"_a, "run"_a, "keep"_a, "aliases"_a,
          "metadata"_a, "timeout"_a, "job"_a, "publication"_a, "expect_fp8"_a);
}

void BindPushing(nb::module_& module) {
  nb::class_<Held<PushHandle>>(module, "PushHandle")
      .def("version", [](const Held<PushHandle>& push) { return push->version(); })
      .def("run", [](const Held<PushHandle>& push) { return push->run(); })
      .def("host_staging", [](const Held<PushHandle>& push) { return push->host_staging(); })
      .def("host_staging_is_planned",
           [](const Held<PushHandle>& push) { return push->host_staging_is_planned(); })
      .def("gpu_bytes", [](const Held<PushHandle>& push) { return push->gpu_bytes(); })
      .def("wait_committed", [](const Held<PushHandle>& push, double timeout) {
        CallUnlocked([&] { return push->WaitCommitted(absl::Seconds(timeout)); });
      });

  using Stream = Held<PushStream>;
  nb::class_<Stream>(module, "PushStream")
      .def("add",
           [](const Stream& stream, const ShardList& list) {
             CallUnlocked([&] { return stream->Add(list.shards()); });
           })
      .def("add_as_alias",
           [](const Stream& stream, const ShardList& list, const nb::str& target) {
             const std::string name = ToUtf8(target);
             return CallUnlocked([&] { return stream->AddAsAlias(list.shards(), name); });
           })
      .def(
          "finish",
          [](const Stream& stream) { return Held(CallUnlocked([&] { return stream->Finish(); })); })
      .def("abort", [](const Stream& stream, const nb::str& reason) {
        const std::string text = ToUtf8(reason);
        RunUnlocked([&] { stream->Abort(text); });
      });
}

void BindPulling(nb::module_& module) {
  module.def("has_adapter_mark", [](const nb::str& name) { return HasAdapterMark(ToUtf8(name)); });
  using Stage = Held<Staged>;
  nb::class_<Stage>(module, "Staged")
      .def("ready",
           [](const Stage& staged) { return CallUnlocked([&] { return staged->Ready(); }); })
      .def("report",
           [](const Stage& staged) { return CallUnlocked([&] { return staged->Report(); }); })
      .def("list",
           [](const Stage& staged) { return Held(CallUnlocked([&] { return staged->List(); })); })
      .def("map",
           [](const Stage& staged) {
             return Held(CallUnlocked([&] { return StagedPull::Of(*staged).Map(); }));
           })
      .def("write",
           [](const Stage& staged, const ShardList& into) {
             return CallUnlocked([&] { return StagedPull::Of(*staged).Write(into.shards()); });
           })
      .def("write",
           [](const Stage& staged, const PreparedShards& into) {
             return CallUnlocked(
                 [&] { return StagedPull::Of(*staged).Write(*pull::Destination::Of(into)); });
           })
      .def("read",
           [](const Stage& staged, uint64_t size_bytes) {
             return Held(CallUnlocked([&] { return staged->Read({size_bytes}); }));
           })
      .def("mark_installed", [](const Stage& staged) { StagedPull::Of(*staged).MarkInstalled(); })
      .def("confirm_install", [](const Stage& staged, bool is_ending) {
        StagedPull::Of(*staged).ConfirmInstall(is_ending);
      });

  nb::class_<Held<Window>>(module, "Window").def("next", [](const Held<Window>& window) {
    std::optional<StagedTensors> group = CallUnlocked([&] { return window->Next(); });
    return group ? nb::cast(Held(*std::move(group))) : nb::none();
  });

  nb::class_<Held<Pin>>(module, "Pin")
      .def("version", [](const Held<Pin>& pin) { return pin->version(); })
      .def("run", [](const Held<Pin>& pin) { return pin->run(); });

  using Updates = Held<Subscription>;
  nb::class_<Updates>(module, "Subscription")
      .def("poll",
           [](const Updates& updates) {
             std::optional<Staged> staged = CallUnlocked([&] { return updates->Poll(); });
             return staged ? nb::cast(Held(*std::move(staged))) : nb::none();
           })
      .def("wait", [](const Updates& updates, double timeout) {
        return Held(CallUnlocked([&] { return updates->Wait(absl::Seconds(timeout)); }));
      });
}

using Connected = Held<Client>;

Connected Connect(const nb::bytes& socket, const nb::str& name_space) {
  const ConnectOptions options = {{socket.c_str(), socket.size()}, ToUtf8(name_space)};
  return Connected(CallUnlocked([&] { return Client::Connect(options); }));
}

Held<PushHandle> Push(const Connected& client, const nb::str& model, ShardList& list,
                      PushOptions options) {
  const std::string name = ToUtf8(model);
  return Held(CallUnlocked([&] {
    push::AddTies(list.RemoveTies(), options.aliases);
    return client->Push(name, list.shards(), options);
  }));
}

Held<PushStream> BeginPush(const Connected& client, const nb::str& model,
                           const PushOptions& options) {
  const std::string name = ToUtf8(model);
  return Held(CallUnlocked([&] { return client->BeginPush(name, options); }));
}

std::optional<std::string> ToRun(nb::handle run) {
  return run.is_none() ? std::nullopt : std::optional(ToUtf8(run));
}

PullOptions ToPullOptions(std::optional<uint64_t> version, nb::handle run, double timeout) {
  return {.version = version, .timeout = absl::Seconds(timeout), .run = ToRun(run)};
}

Held<Staged> Stage(const Connected& client, const nb::str& model, const PreparedShards* into,
                   std::optional<uint64_t> version, nb::handle run, bool strict, double timeout,
                   bool observer) {
  const std::string name = ToUtf8(model);
  PullOptions options = ToPullOptions(version, run, timeout);
  options.strict = strict;
  options.observer = observer;
  return Held(CallUnlocked([&] {
    return into == nullptr ? client->StageAll(name, options) : client->Stage(name, *into, options);
  }));
}

Held<Subscription> Subscribe(const Connected& client, const nb::str& model,
                             const PreparedShards* into, const nb::str& group, int rank, int size,
                             nb::handle run, bool strict, double timeout) {
  const std::string name = ToUtf8(model);
  const SubscribeOptions options = {ToUtf8(group),          rank,   size,
                                    absl::Seconds(timeout), strict, ToRun(run)};
  return Held(CallUnlocked([&] {
    return into == nullptr ? client->SubscribeAll(name, options)
                           : client->Subscribe(name, *into, options);
  }));
}

VersionContents Describe(const Connected& client, const nb::str& model,
                         std::optional<uint64_t> version, nb::handle run, double timeout) {
  const std::string name = ToUtf8(model);
  const PullOptions options = ToPullOptions(version, run, timeout);
  return CallUnlocked([&] { return client->Describe(name, options); });
}

std::vector<std::string> Verify(const Connected& client, const nb::str& model,
                                const ShardList& list, std::optional<uint64_t> version,
                                nb::handle run, double timeout) {
  const std::string name = ToUtf8(model);
  const PullOptions options = ToPullOptions(version, run, timeout);
  return CallUnlocked([&] { return client->Verify(name, list.shards(), options); });
}

std::vector<VersionInfo> ListVersions(const Connected& client, const nb::str& model) {
  const std::string name = ToUtf8(model);
  return CallUnlocked([&] { return client->ListVersions(name); });
}

Held<Pin> PinVersion(const Connected& client, const nb::str& model, std::optional<uint64_t> version,
                     nb::handle run, double timeout) {
  const std::string name = ToUtf8(model);
  const PullOptions options = ToPullOptions(version, run, timeout);
  return Held(CallUnlocked([&] { return client->PinVersion(name, options); }));
}

std::vector<ReaderInfo> ListReaders(const Connected& client, const nb::str& model) {
  const std::string name = ToUtf8(model);
  return CallUnlocked([&] { return client->ListReaders(name); });
}

void WaitInstalled(const Connected& client, const nb::str& model, uint64_t version,
                   const nb::list& groups, uint32_t count, nb::handle run, double timeout) {
  const std::string name = ToUtf8(model);
  WaitInstalledOptions options = {
      .count = count, .run = ToRun(run), .timeout = absl::Seconds(timeout)};
  for (const nb::handle group : groups) options.groups.push_back(ToUtf8(group));
  CallUnlocked([&] { return client->WaitInstalled(name, version, options); });
}

void Remove(const Connected& client, const nb::str& model, std::optional<uint64_t> version) {
  const std::string name = ToUtf8(model);
  CallUnlocked([&] { return client->Remove(name, version); });
}

void BindClient(nb::module_& module) {
  module.def("dismiss_keepers", [](bool failed) {
    RunUnlockedToTheEnd([failed] { session::DismissKeepers(failed); });
  });
  module.def("connect", Connect);
  nb::class_<Connected>(module, "Client")
      .def("push", Push)
      .def("begin_push", BeginPush)
      .def("stage", Stage, "model"_a, "into"_a.none(), "version"_a.none(), "run"_a.none(),
           "strict"_a, "timeout"_a, "observer"_a)
      .def("subscribe", Subscribe, "model"_a, "into"_a.none(), "group"_a, "rank"_a, "size"_a,
           "run"_a.none(), "strict"_a, "timeout"_a)
      .def("verify", Verify, "model"_a, "shards"_a, "version"_a.none(), "run"_a.none(), "timeout"_a)
      .def("versions", ListVersions)
      .def("pin", PinVersion, "model"_a, "version"_a.none(), "run"_a.none(), "timeout"_a)
      .def("readers", ListReaders)
      .def("wait_installed", WaitInstalled, "model"_a, "version"_a, "groups"_a, "count"_a,
           "run"_a.none(), "timeout"_a)
      .def("remove", Remove, "model"_a, "version"_a.none())
      .def("describe", Describe, "model"_a, "version"_a.none(), "run"_a.none(), "timeout"_a)
      .def("close", [](const Connected& client, double timeout, bool failed) {
        const absl::Duration wait = absl::Seconds(timeout);
        CallUnlocked(
            [&] { return failed ? client->CloseAfterFailure(wait) : client->Close(wait); });
      });
}

}  // namespace
}  // namespace rdmad::python

NB_MODULE(_core, module) {  // NOLINT: nanobind's macro makes the names and the signature.
  // Objects that a program still holds at exit are not leaks in this module.
  nanobind::set_leak_warnings(false);
  module.attr("RELEASE") = std::string(rdmad::ReleaseVersion());
  rdmad::python::BindResults(module);
  rdmad::python::BindInputs(module);
  rdmad::python::BindWatch(module);
  rdmad::python::BindPushing(module);
  rdmad::python::BindPulling(module);
  rdmad::python::BindClient(module);
}
