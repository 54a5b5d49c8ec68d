#include <algorithm>
#include <cstdio>
#include <map>

#include "client/rdmactl/ask.h"
#include "client/rdmactl/terminal.h"
#include "client/session/client_state.h"
#include "common/text.h"
#include "common/units.h"

namespace rdmad::ctl {
namespace {

using Timeline = v1::GetTimelineResponse;

Json Label(const char* what, int process, int thread, const std::string& name) {
  return {
      {"ph", "M"}, {"name", what}, {"pid", process}, {"tid", thread}, {"args", {{"name", name}}}};
}

// A trace in Chrome's format, which Perfetto opens. Each node becomes a process, and each track as
// many threads as it needs for no two of its spans to overlap.
class Trace {
 public:
  void Add(Timeline::Node node) {
    const int process = ++ids_;
    events_.push_back(Label("process_name", process, process, node.name()));
    std::ranges::stable_sort(*node.mutable_spans(), {}, &Timeline::Span::start_micros);
    std::map<std::string, std::vector<Lane>> lanes_by_track;
    for (const Timeline::Span& span : node.spans()) {
      const int64_t start = std::max<int64_t>(span.start_micros(), 0);
      const int64_t end = std::max(span.end_micros(), start);
      std::vector<Lane>& lanes = lanes_by_track[span.track()];
      auto lane =
          std::ranges::find_if(lanes, [start](const Lane& l) { return l.busy_until <= start; });
      if (lane == lanes.end()) {
        lane = lanes.insert(lanes.end(), {++ids_});
        events_.push_back(Label("thread_name", process, lane->thread, span.track()));
      }
      lane->busy_until = end;
      events_.push_back({{"ph", "X"},
                         {"name", span.phase()},
                         {"pid", process},
                         {"tid", lane->thread},
                         {"ts", start},
                         {"dur", end - start},
                         {"args", {{"bytes", span.bytes()}}}});
    }
  }

  absl::Status Write(const std::string& path) const {
    const std::string text = Json{{"traceEvents", events_}}.dump() + "\n";
    const std::unique_ptr<FILE, int (*)(FILE*)> file(fopen(path.c_str(), "we"), fclose);
    if (file != nullptr && fputs(text.c_str(), file.get()) >= 0 && fflush(file.get()) == 0)
      return absl::OkStatus();
    return ErrnoError(errno, "cannot write " + Quote(path));
  }

 private:
  struct Lane {
    int thread = 0;
    int64_t busy_until = 0;
  };

  Json events_ = Json::array();
  int ids_ = 0;
};

}  // namespace

absl::StatusOr<Output> WriteTimeline(const Arguments& arguments) {
  v1::GetTimelineRequest request;
  RDMAD_ASSIGN_OR_RETURN(*request.mutable_name(),
                         session::NameModel(arguments.connect.name_space, arguments.model));
  if (arguments.version) request.set_version(*arguments.version);
  RDMAD_ASSIGN_OR_RETURN(const auto timeline, Ask<Timeline>(arguments, request));

  Trace trace;
  std::vector<std::string> nodes;
  std::vector<std::string> silent;
  uint64_t omitted = 0;
  for (const Timeline::Node& node : timeline.nodes()) {
    (node.error().empty() ? nodes : silent).push_back(node.name());
    omitted += node.omitted();
    if (node.error().empty()) {
      trace.Add(node);
    } else {
      Complain(absl::StrCat("node ", Quote(node.name()), " is left out: ", node.error()));
    }
  }
  RDMAD_RETURN_IF_ERROR(trace.Write(arguments.path));
  return Output{
      {{"model", arguments.model},
       {"version", timeline.version()},
       {"run", timeline.run()},
       {"file", arguments.path},
       {"nodes", nodes},
       {"silent_nodes", silent},
       {"omitted_spans", omitted}},
      absl::StrFormat("Wrote version %d of %s, as %s saw it, to %s. Open that in Perfetto.%s\n",
                      timeline.version(), Quote(arguments.model),
                      nodes.empty() ? "no node" : Printable(ListSome(nodes)), Quote(arguments.path),
                      omitted == 0 ? ""
                                   : absl::StrCat(" It lacks ", omitted,
                                                  " spans, for which there was no room."))};
}

}  // namespace rdmad::ctl
