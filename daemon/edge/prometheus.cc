#include "daemon/edge/prometheus.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <cmath>
#include <deque>

#include "common/text.h"

namespace rdmad::edge {
namespace {

using prometheus::MetricType;
using Labels = std::vector<prometheus::ClientMetric::Label>;

class Family {
 public:
  explicit Family(prometheus::MetricFamily& family) : family_(family) {}

  prometheus::ClientMetric& Add(uint64_t value, Labels labels = {}) const {
    prometheus::ClientMetric& metric = family_.metric.emplace_back();
    for (auto& label : labels) label.value = Printable(label.value);
    metric.label = std::move(labels);
    metric.counter.value = metric.gauge.value = static_cast<double>(value);
    return metric;
  }

  void Add(const metrics::Histogram& histogram, Labels labels) const {
    prometheus::ClientMetric::Histogram& metric = Add(0, std::move(labels)).histogram;
    metric.sample_sum = histogram.sum_seconds;
    for (size_t i = 0; i < histogram.counts.size(); ++i) {
      metric.sample_count += histogram.counts[i];
      const bool is_last = i == metrics::Histogram::kBoundsSeconds.size();
      metric.bucket.push_back(
          {metric.sample_count, is_last ? INFINITY : metrics::Histogram::kBoundsSeconds[i]});
    }
  }

 private:
  prometheus::MetricFamily& family_;
};

class Page {
 public:
  Family Start(MetricType type, const std::string& name, const char* help) {
    return Family(families_.emplace_back(prometheus::MetricFamily{"rdmad_" + name, help, type}));
  }
  Family Counter(const std::string& name, const char* help) {
    return Start(MetricType::Counter, name + "_total", help);
  }
  Family Gauge(const std::string& name, const char* help) {
    return Start(MetricType::Gauge, name, help);
  }

  std::string Format() const {
    return prometheus::TextSerializer().Serialize({families_.begin(), families_.end()});
  }

 private:
  std::deque<prometheus::MetricFamily> families_;  // Its elements never move.
};

void AddState(const metrics::StatusReport& status, Page& page) {
  page.Gauge("info", "Always 1.").Add(1, {{"node", status.node()}, {"release", status.release()}});
  page.Gauge("ready", "1 if it has tested its ports, has joined, and is not stopping.")
      .Add(status.ready() ? 1 : 0);
  page.Gauge("overdue_loans", "Memory that a client has kept past its own timeout.")
      .Add(std::ranges::count_if(status.leases(), &metrics::StatusReport::Lease::overdue));

  const Family transfers = page.Gauge("transfers", "Transfers under way.");
  for (const char* kind : {"push", "pull", "serve"}) {
    transfers.Add(
        std::ranges::count(status.transfers(), kind, &metrics::StatusReport::Transfer::kind),
        {{"kind", kind}});
  }
  const Family lag = page.Gauge(
      "version_lag", "How far the most stale connected reader is behind the newest version.");
  for (const metrics::StatusReport::Lag& entry : status.lags()) {
    lag.Add(entry.versions(),
            {{"job_namespace", entry.name().name_space()}, {"model", entry.name().model()}});
  }

  // A series for each peer's link would grow with the square of the cluster.
  std::map<std::string, uint64_t> restarts_by_kind;
  for (const metrics::StatusReport::Actor& actor : status.actors()) {
    restarts_by_kind[actor.name().substr(0, actor.name().find('/'))] += actor.restarts();
  }
  const Family restarts = page.Counter("actor_restarts", "Actors that failed and were replaced.");
  for (const auto& [kind, count] : restarts_by_kind) restarts.Add(count, {{"actor", kind}});
}

void AddPorts(const metrics::StatusReport& status, Page& page) {
  const Family usable =
      page.Gauge("port_usable", "1 if a test transfer went through the port intact.");
  const Family sent = page.Counter("sent_bytes", "Weight bytes that peers have read.");
  const Family received = page.Counter("received_bytes", "Weight bytes received on the port.");
  for (const metrics::StatusReport::Port& port : status.ports()) {
    const Labels labels = {{"transport", port.transport()}, {"port", port.name()}};
    usable.Add(port.usable() ? 1 : 0, labels);
    sent.Add(port.bytes_sent(), labels);
    received.Add(port.bytes_received(), labels);
  }
  page.Counter("checksum_failures", "Pieces that arrived damaged, and were not installed.")
      .Add(status.checksum_failures());
}

void AddMemory(const metrics::StatusReport& status, Page& page) {
  const Family budget = page.Gauge("memory_budget_bytes", "The most that weights may take.");
  const Family used = page.Gauge("memory_used_bytes", "Taken by versions and their copies.");
  const Family spare = page.Gauge("memory_spare_bytes", "Kept for reuse.");
  const auto add = [&](const metrics::StatusReport::Memory& memory, const std::string& device) {
    budget.Add(memory.budget_bytes(), {{"device", device}});
    used.Add(memory.used_bytes(), {{"device", device}});
    spare.Add(memory.free_bytes(), {{"device", device}});
  };
  add(status.memory(), "host");
  for (const metrics::StatusReport::Memory& gpu : status.gpus()) add(gpu, gpu.gpu());
}

void AddTally(const metrics::Tally& tally, Page& page) {
  const auto count = [&](metrics::Ending ending) {
    return tally.endings.at(static_cast<size_t>(ending));
  };
  const Family pushes = page.Counter("pushes", "Pushes of one rank, by outcome.");
  pushes.Add(count(metrics::Ending::kPushCommitted), {{"outcome", "committed"}});
  pushes.Add(count(metrics::Ending::kPushFailed), {{"outcome", "failed"}});
  const Family pulls = page.Counter("pulls", "Pulls of one rank, by outcome.");
  pulls.Add(count(metrics::Ending::kPullStaged), {{"outcome", "staged"}});
  pulls.Add(count(metrics::Ending::kPullFailed), {{"outcome", "failed"}});

  const Family phases =
      page.Start(MetricType::Histogram, "phase_seconds", "Time in each phase of a push or a pull.");
  for (size_t i = 0; i < tally.phases.size(); ++i)
    phases.Add(tally.phases[i], {{"phase", metrics::kPhaseNames[i]}});
  const Family retries = page.Counter("retries", "Second tries, by what was tried again.");
  for (size_t i = 0; i < tally.retries.size(); ++i)
    retries.Add(tally.retries[i], {{"of", metrics::kRetryNames[i]}});
  const Family refusals =
      page.Counter("refusals", "Work that was refused, by the queue that was full.");
  for (size_t i = 0; i < tally.refusals.size(); ++i)
    refusals.Add(tally.refusals[i], {{"queue", kQueueNames[i]}});
  const Family fallbacks = page.Counter(
      "fallbacks", "Uses of a slower path, by the finding that ruled out a faster one.");
  for (const auto& [key, uses] : tally.fallbacks)
    fallbacks.Add(uses, {{"to", key.first}, {"cause", key.second}});
}

}  // namespace

std::string FormatMetrics(const metrics::StatusReport& status, const metrics::Tally& tally) {
  Page page;
  AddState(status, page);
  AddPorts(status, page);
  AddMemory(status, page);
  AddTally(tally, page);
  return page.Format();
}

}  // namespace rdmad::edge
