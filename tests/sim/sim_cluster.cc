#include "tests/sim/sim_cluster.h"

#include "common/environment.h"
#include "daemon/base/log.h"

namespace rdmad::test {

SimCluster::SimCluster(uint64_t seed) : runtime(seed) {
  SetLogLevel(ParseLogLevel(GetVariable("RDMAD_LOG_LEVEL")).value_or(LogLevel::kOff));
  fast.network = slow.network = &network;
  slow.reads = fast.reads;
  slow.fills_cache = true;
  fast.scribbles = slow.scribbles = true;
  Start("catalog");
}

SimCluster::~SimCluster() {
  running_.clear();
  runtime.Stop();
}

void SimCluster::Launch(const std::string& name, std::optional<uint64_t> memory_bytes) {
  Crash(name);
  NodeConfig config = defaults;
  config.name = name;
  config.address = name + ":1";
  config.host_memory_bytes = memory_bytes.value_or(defaults.host_memory_bytes);
  config.load_gpu_driver = [driver = NewSimDriver(gpus[name])] { return driver; };
  const NodeHandle& context = contexts_.emplace_back(runtime, network, std::move(config));
  network.Attach(context);
  const auto on_fatal = [](const absl::Status& cause) {
    throw std::runtime_error(cause.ToString());
  };
  running_[name] = {
      &context, std::make_unique<Node>(
                    context, Transports{NewSimTransport(fast, name), NewSimTransport(slow, name)},
                    on_fatal, new_store)};
}

void SimCluster::Start(const std::string& name, std::optional<uint64_t> memory_bytes) {
  Launch(name, memory_bytes);
  AwaitReady(name);
}

std::vector<std::string> SimCluster::ListRunning() const {
  std::vector<std::string> names;
  names.reserve(running_.size());
  for (const auto& [name, life] : running_) names.push_back(name);
  return names;
}

void SimCluster::AwaitReady(const std::string& name) {
  const absl::Time deadline = runtime.Now() + absl::Minutes(1);
  while (!Status(name).ready()) {
    if (runtime.Now() > deadline) throw std::runtime_error(Status(name).waiting_for());
    runtime.RunFor(absl::Milliseconds(20));
  }
}

void SimCluster::Crash(const std::string& name) {
  if (const auto life = running_.extract(name)) network.Detach(*life.mapped().context);
}

StatusReport SimCluster::Status(const std::string& name) {
  return Call<StatusReport>(node(name), v1::GetStatusRequest()).value();
}

uint64_t SimCluster::BytesSent(const std::string& name) {
  runtime.RunFor(absl::Milliseconds(50));
  return Status(name).bytes_sent();
}

std::vector<uint64_t> SimCluster::ListVersions(const std::string& name) {
  const auto listed = Call<v1::ListVersionsResponse>(node(name), v1::ListVersionsRequest()).value();
  std::vector<uint64_t> numbers;
  for (const v1::VersionInfo& info : listed.versions()) numbers.push_back(info.version());
  return numbers;
}

absl::Status SimCluster::Remove(const std::string& name, std::optional<uint64_t> version) {
  v1::RemoveRequest request;
  request.mutable_name()->set_model(kSimModel);
  if (version) request.set_version(*version);
  return Call<v1::RemoveResponse>(node(name), request).status();
}

}  // namespace rdmad::test
