#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "client/rdmactl/ask.h"
#include "client/rdmactl/terminal.h"
#include "common/clock.h"
#include "common/environment.h"
#include "common/text.h"
#include "common/units.h"

namespace rdmad::ctl {
namespace {

using Rows = std::vector<std::vector<std::string>>;
using Status = v1::GetStatusResponse;

constexpr absl::Duration kInterval = absl::Seconds(1);

struct Sample {
  Status status;
  absl::Time taken;
};

absl::StatusOr<Sample> TakeSample(const Arguments& arguments) {
  RDMAD_ASSIGN_OR_RETURN(Status status,
                         Ask<Status>(arguments, v1::GetStatusRequest(), absl::ZeroDuration()));
  return Sample{std::move(status), MonotonicNow()};
}

std::string Spell(const v1::ModelName& name) {
  return name.name_space() == "default" ? name.model()
                                        : absl::StrCat(name.name_space(), "/", name.model());
}

void ShowPorts(const Sample& before, const Sample& now, Output& output) {
  const absl::Duration elapsed = now.taken - before.taken;
  Json& json = output.json["ports"] = Json::array();
  Rows rows = {{"PORT", "TRANSPORT", "USABLE", "IN", "OUT", "RECEIVED", "SENT"}};
  for (const Status::Port& port : now.status.ports()) {
    const auto found = std::ranges::find(before.status.ports(), port.name(), &Status::Port::name);
    const Status::Port& earlier = found == before.status.ports().end() ? port : *found;
    // The counts fall if the daemon has restarted.
    const uint64_t in =
        port.bytes_received() - std::min(port.bytes_received(), earlier.bytes_received());
    const uint64_t out = port.bytes_sent() - std::min(port.bytes_sent(), earlier.bytes_sent());
    json.push_back(
        {{"name", port.name()},
         {"transport", port.transport()},
         {"usable", port.usable()},
         {"bytes_received", port.bytes_received()},
         {"bytes_sent", port.bytes_sent()},
         {"bytes_received_per_second", static_cast<double>(in) / absl::ToDoubleSeconds(elapsed)},
         {"bytes_sent_per_second", static_cast<double>(out) / absl::ToDoubleSeconds(elapsed)}});
    rows.push_back({port.name(), port.transport(), port.usable() ? "yes" : "no",
                    FormatRate(in, elapsed), FormatRate(out, elapsed),
                    FormatBytes(port.bytes_received()), FormatBytes(port.bytes_sent())});
  }
  absl::StrAppend(&output.text, "\n", FormatTable(rows));
}

void ShowTransfers(const Status& status, Output& output) {
  Json& json = output.json["transfers"] = Json::array();
  Rows rows = {{"TRANSFER", "MODEL", "VERSION", "FOR", "PHASE", "DONE", "OF", "AGE"}};
  for (const Status::Transfer& transfer : status.transfers()) {
    json.push_back({{"kind", transfer.kind()},
                    {"namespace", transfer.name().name_space()},
                    {"model", transfer.name().model()},
                    {"version", transfer.version()},
                    {"party", transfer.party()},
                    {"phase", transfer.phase()},
                    {"done_bytes", transfer.done_bytes()},
                    {"total_bytes", transfer.total_bytes()},
                    {"age_seconds", transfer.age_seconds()}});
    rows.push_back({transfer.kind(), Spell(transfer.name()), absl::StrCat(transfer.version()),
                    transfer.party(), transfer.phase(), FormatBytes(transfer.done_bytes()),
                    transfer.total_bytes() == 0 ? "-" : FormatBytes(transfer.total_bytes()),
                    FormatSeconds(absl::Seconds(transfer.age_seconds()))});
  }
  absl::StrAppend(&output.text, "\n", json.empty() ? "No transfers.\n" : FormatTable(rows));
}

void ShowLags(const Status& status, Output& output) {
  Json& json = output.json["lags"] = Json::array();
  Rows rows = {{"MODEL", "VERSIONS BEHIND"}};
  for (const Status::Lag& lag : status.lags()) {
    json.push_back({{"namespace", lag.name().name_space()},
                    {"model", lag.name().model()},
                    {"versions", lag.versions()}});
    rows.push_back({Spell(lag.name()), absl::StrCat(lag.versions())});
  }
  if (!json.empty()) absl::StrAppend(&output.text, "\n", FormatTable(rows));
}

Output Show(const Sample& before, const Sample& now) {
  const Status& status = now.status;
  Output output = {
      {{"node", status.node()}},
      FormatTable({{status.node(),
                    absl::StrCat("memory ", FormatBytes(status.memory().used_bytes()), " of ",
                                 FormatBytes(status.memory().budget_bytes())),
                    status.ready() ? "ready" : "not ready: " + status.waiting_for()}})};
  ShowPorts(before, now, output);
  ShowTransfers(status, output);
  ShowLags(status, output);
  return output;
}

// Changes no terminal mode, so a signal may safely end the program at any time.
absl::Status Redraw(const std::string& text) {
  winsize size = {};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_row < 2 || size.ws_col < 5)
    size = {24, 80};
  std::vector<absl::string_view> lines = absl::StrSplit(text, '\n');
  lines.resize(std::min<size_t>(lines.size(), size.ws_row - 1));
  std::string screen = "\033[H";
  for (const absl::string_view line : lines)
    absl::StrAppend(&screen, Abbreviate(line, size.ws_col - 4), "\033[K\n");
  if (absl::PrintF("%s\033[J", screen) >= 0 && fflush(stdout) == 0) return absl::OkStatus();
  return ErrnoError(errno, "cannot write the output");
}

}  // namespace

absl::StatusOr<Output> Top(const Arguments& arguments) {
  const bool live = !arguments.json && isatty(STDOUT_FILENO) == 1 && GetVariable("TERM") != "dumb";
  RDMAD_ASSIGN_OR_RETURN(Sample before, TakeSample(arguments));
  while (true) {
    absl::SleepFor(kInterval);
    absl::StatusOr<Sample> now = TakeSample(arguments);
    if (!live) return now.ok() ? absl::StatusOr<Output>(Show(before, *now)) : now.status();
    RDMAD_RETURN_IF_ERROR(
        Redraw(now.ok() ? Show(before, *now).text : Printable(now.status().message())));
    if (now.ok()) before = *std::move(now);
  }
}

}  // namespace rdmad::ctl
