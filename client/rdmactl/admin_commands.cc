#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "client/rdmactl/ask.h"
#include "client/rdmactl/network_output.h"
#include "client/rdmactl/terminal.h"
#include "client/session/client_state.h"
#include "common/clock.h"
#include "common/text.h"

namespace rdmad::ctl {
namespace {

using Rows = std::vector<std::vector<std::string>>;

constexpr absl::Duration kStatusInterval = absl::Milliseconds(50);

using Memory = v1::GetStatusResponse::Memory;

Json MemoryAsJson(const Memory& memory) {
  return {{"budget_bytes", memory.budget_bytes()},
          {"used_bytes", memory.used_bytes()},
          {"free_bytes", memory.free_bytes()},
          {"segments", memory.segments()}};
}

std::string MemoryAsText(const Memory& memory) {
  return absl::StrFormat("%s of %s in use, %s kept for reuse", FormatBytes(memory.used_bytes()),
                         FormatBytes(memory.budget_bytes()), FormatBytes(memory.free_bytes()));
}

Json StatusAsJson(const v1::GetStatusResponse& status) {
  Json json = {
      {"node", status.node()},
      {"ready", status.ready()},
      {"waiting_for", status.waiting_for()},
      {"release", status.release()},
      {"address", status.address()},
      {"address_finding", status.has_address_finding() ? AsJson(status.address_finding()) : Json()},
      {"store_findings", AsJson(status.store_findings())},
      {"bytes_sent", status.bytes_sent()},
      {"bytes_received", status.bytes_received()},
      {"checksum_failures", status.checksum_failures()},
      {"memory", MemoryAsJson(status.memory())},
      {"gpus", Json::array()},
      {"quotas", Json::array()},
      {"actors", Json::array()},
      {"leases", Json::array()}};
  json["memory"]["pool_bytes"] = status.memory().pool_bytes();
  for (const Memory& gpu : status.gpus())
    json["gpus"].emplace_back(MemoryAsJson(gpu))["uuid"] = gpu.gpu();
  for (const v1::GetStatusResponse::Quota& quota : status.quotas()) {
    json["quotas"].push_back({{"scope", quota.scope()},
                              {"quota_bytes", quota.quota_bytes()},
                              {"used_bytes", quota.used_bytes()}});
  }
  for (const v1::GetStatusResponse::Actor& actor : status.actors()) {
    json["actors"].push_back({{"name", actor.name()},
                              {"running", actor.running()},
                              {"restarts", actor.restarts()},
                              {"last_failure", actor.last_failure()}});
  }
  for (const v1::GetStatusResponse::Lease& lease : status.leases()) {
    json["leases"].push_back({{"holder", lease.holder()},
                              {"purpose", lease.purpose()},
                              {"age_seconds", lease.age_seconds()},
                              {"overdue", lease.overdue()}});
  }
  return json;
}

std::string StatusAsText(const v1::GetStatusResponse& status) {
  Rows rows = {
      {"node", absl::StrCat(status.node(), " (rdmad ", status.release(), ")")},
      {"state", status.ready() ? "ready" : "not ready: " + status.waiting_for()},
      {"address", status.address().empty() ? "none: it stands alone" : status.address()},
      {"memory", MemoryAsText(status.memory())},
      {"traffic", absl::StrFormat(
                      "%s sent, %s received, %d failed checksums", FormatBytes(status.bytes_sent()),
                      FormatBytes(status.bytes_received()), status.checksum_failures())},
      {"actors", absl::StrFormat(
                     "%d of %d running",
                     std::ranges::count_if(status.actors(), &v1::GetStatusResponse::Actor::running),
                     status.actors_size())},
  };
  if (status.ready() && status.has_address_finding())
    rows.push_back({"warning", status.address_finding().message()});
  for (const Memory& gpu : status.gpus())
    rows.push_back({"gpu", gpu.gpu() + ": " + MemoryAsText(gpu)});
  for (const v1::GetStatusResponse::Quota& quota : status.quotas()) {
    rows.push_back({"quota", absl::StrFormat("%s: %s of %s in use", quota.scope(),
                                             FormatBytes(quota.used_bytes()),
                                             FormatBytes(quota.quota_bytes()))});
  }
  for (const v1::GetStatusResponse::Actor& actor : status.actors()) {
    if (actor.last_failure().empty()) continue;
    rows.push_back(
        {"failure", absl::StrFormat("%s, restarted %s: %s", actor.name(),
                                    FormatCount(actor.restarts(), "time"), actor.last_failure())});
  }
  for (const v1::GetStatusResponse::Lease& lease : status.leases()) {
    rows.push_back({lease.overdue() ? "overdue" : "lease",
                    absl::StrFormat("%s: %s, for %s", lease.holder(), lease.purpose(),
                                    FormatSeconds(absl::Seconds(lease.age_seconds())))});
  }
  FindingList findings;
  for (const v1::Finding& finding : status.store_findings()) findings.Add("the store", finding);
  return FormatTable(rows) + findings.Format();
}

}  // namespace

absl::StatusOr<Output> Remove(const Arguments& arguments) {
  v1::RemoveRequest request;
  RDMAD_ASSIGN_OR_RETURN(*request.mutable_name(),
                         session::NameModel(arguments.connect.name_space, arguments.model));
  if (arguments.version) request.set_version(*arguments.version);
  RDMAD_ASSIGN_OR_RETURN(const auto response, Ask<v1::RemoveResponse>(arguments, request));
  const std::vector<uint64_t> removed(response.removed().begin(), response.removed().end());
  const std::string which = removed.empty()
                                ? ""
                                : absl::StrCat(removed.size() == 1 ? "version " : "versions ",
                                               absl::StrJoin(removed, ", "), " of ");
  return Output{{{"model", arguments.model}, {"removed", removed}},
                absl::StrCat("Removed ", which, Quote(arguments.model), ".\n")};
}

absl::StatusOr<Output> Trim(const Arguments& arguments) {
  RDMAD_ASSIGN_OR_RETURN(const auto freed, Ask<v1::TrimResponse>(arguments, v1::TrimRequest()));
  return Output{{{"host_bytes", freed.host_bytes()}, {"gpu_bytes", freed.gpu_bytes()}},
                absl::StrFormat("Gave back %s of host memory and %s of GPU memory.\n",
                                FormatBytes(freed.host_bytes()), FormatBytes(freed.gpu_bytes()))};
}

absl::StatusOr<Output> ShowStatus(const Arguments& arguments) {
  const absl::Time deadline = MonotonicNow() + arguments.wait;
  while (true) {
    const auto status = session::AskForStatus(session::ChooseSocket(arguments.connect.socket));
    if (!(status.ok() && status->ready()) && MonotonicNow() < deadline) {
      absl::SleepFor(kStatusInterval);
      continue;
    }
    RDMAD_RETURN_IF_ERROR(status.status());
    Output output = {StatusAsJson(*status), StatusAsText(*status)};
    if (!status->ready()) output.failure = "";
    return output;
  }
}

}  // namespace rdmad::ctl
