#include "daemon/metrics/monitor.h"

#include <algorithm>
#include "transports/disk/disk_transport.h"

namespace rdmad::metrics {
namespace {

constexpr size_t kSyncsRemembered = 16;

// The most spans kept for one sync.
constexpr size_t kMaxSpans = 1024;
// Lower than kMaxSpans, to leave room for the phases that follow the reads.
constexpr size_t kMaxSpansForReads = 768;

}  // namespace

void Monitor::OnSpan(const Sync& sync, Span span) {
  tally_.phases.at(static_cast<size_t>(span.phase))
      .Add(absl::ToDoubleSeconds(span.end - span.start));
  auto trace = std::ranges::find(traces_, sync, &Trace::sync);
  if (trace == traces_.end()) {
    if (traces_.size() == kSyncsRemembered) traces_.pop_back();
    trace = traces_.insert(traces_.begin(), {sync});
  }
  if (trace->spans.size() < (span.phase == Phase::kRead ? kMaxSpansForReads : kMaxSpans)) {
    trace->spans.push_back(std::move(span));
  } else {
    ++trace->omitted;
  }
}

void Monitor::GetTally(Reply<Tally> reply) {
  for (size_t i = 0; i < tally_.refusals.size(); ++i) {
    tally_.refusals.at(i) = runtime().refusals().Of(static_cast<Queue>(i));
  }
  reply(tally_);
}

void Monitor::ListSpans(const wire::Process& /*from*/, const wire::ListSpans& request,
                        Reply<wire::Response> reply) {
  const Sync sync = {{request.name_space(), request.model()}, request.run(), request.version()};
  wire::Response response;
  wire::Spans& spans = *response.mutable_spans();
  if (const auto trace = std::ranges::find(traces_, sync, &Trace::sync); trace != traces_.end()) {
    spans.set_omitted(trace->omitted);
    for (const Span& span : trace->spans) {
      wire::Spans::Span& entry = *spans.add_spans();
      entry.set_phase(NameOf(span.phase));
      entry.set_track(span.track);
      entry.set_start_micros(clock_.MicrosAt(span.start));
      entry.set_end_micros(clock_.MicrosAt(span.end));
      entry.set_bytes(span.bytes);
    }
  }
  reply(std::move(response));
}

void Monitor::Complete(StatusReport report, Reply<StatusReport> reply) {
  // The store is read when a holder is gone, even if --transports gives it no port.
  if (traffic_.contains(kDiskTransport) &&
      std::ranges::count(report.ports(), kDiskTransport, &StatusReport::Port::name) == 0) {
    StatusReport::Port& store = *report.add_ports();
    store.set_name(kDiskTransport);
    store.set_transport(kDiskTransport);
    store.set_usable(true);
  }
  for (StatusReport::Port& port : *report.mutable_ports()) {
    port.set_bytes_sent(traffic_[port.name()].sent_bytes);
    port.set_bytes_received(traffic_[port.name()].received_bytes);
  }
  reply(std::move(report));
}

}  // namespace rdmad::metrics
