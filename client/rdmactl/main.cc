#include <CLI/CLI.hpp>
#include <cmath>
#include <cstdio>
#include <exception>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "client/rdmactl/commands.h"
#include "client/rdmactl/terminal.h"
#include "common/status.h"
#include "common/text.h"
#include "common/version.h"

namespace rdmad::ctl {
namespace {

constexpr int kExitFailure = 1;
constexpr int kExitUsage = 2;

using Command = absl::StatusOr<Output> (*)(const Arguments&);

// Parses the command line into Arguments.
class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", absl::StrCat("rdmactl ", ReleaseVersion()));
    app_.require_subcommand(0, 1);
    AddCommonFlags(app_);

    CLI::App& push = Add("push", "Push a safetensors file or a Hugging Face folder", Push);
    AddTransferFlags(push, "PATH", "The file or folder", "default: one more than the highest");
    AddRun(push, "The trainer's run label");
    push.add_flag("--force", arguments_.force, "Push over a live trainer, which fences it");
    push.add_option("--keep", arguments_.keep, "Versions to keep (default: the daemon's)")
        ->type_name("N")
        ->check(CLI::PositiveNumber.description(""));

    CLI::App& pull = Add("pull", "Write a version to a folder as safetensors", Pull);
    AddTransferFlags(pull, "DIR", "The folder to write in", "default: the newest");
    AddRun(pull, "Only this run's versions");

    CLI::App& ls = Add("ls", "List committed versions, and who serves which", ListVersions);
    ls.add_option("MODEL", arguments_.model, "Only this model");
    ls.add_flag("--all", arguments_.all, "Those of every namespace");
    CLI::App& describe = Add("describe", "List a version's tensors", Describe);
    AddModelAndVersion(describe, "default: the newest");
    AddRun(describe, "Only this run's versions");
    AddTimeout(describe);
    CLI::App& diff = Add("diff", "Say which tensors differ between two versions", Diff);
    diff.add_option("MODEL", arguments_.model, "The model's name")->required();
    diff.add_option("FROM", compared_[0], "A version's number")->required();
    diff.add_option("TO", compared_[1], "Another's")->required();
    AddTimeout(diff);
    AddModelAndVersion(Add("rm", "Remove a model, or one version of it", Remove),
                       "default: all of them");
    Add("status", "Show the daemon's state; succeeds once it is ready", ShowStatus)
        .add_option("--wait", wait_, "How long to wait for that")
        ->type_name("SECONDS");
    Add("top", "Watch this node's transfers and ports", Top);
    CLI::App& timeline =
        Add("timeline", "Write what every node did for one version, for Perfetto", WriteTimeline);
    AddModelAndVersion(timeline, "default: the newest");
    timeline.add_option("FILE", arguments_.path, "The JSON file to write")->required();
    Add("trim", "Give back the host and GPU memory that no version or reader needs", Trim);
    Add("devices", "List this node's ports, and whether each works", ListDevices);
    Add("peers", "List the other nodes, with the route from each and why", ListPeers);

    CLI::App& doctor =
        Add("doctor", "Test this node's ports and GPUs, and explain the route; needs no daemon",
            Doctor);
    AddPeerFlags(doctor, "Also try every pair of ports with that node");
    doctor
        .add_option_function<std::string>(
            "--require", [this](const auto&) { arguments_.require_rdma = true; },
            "Fail unless the route is RDMA")
        ->type_name("rdma")
        ->check(CLI::IsMember({"rdma"}, CLI::ignore_case).description(""));

    CLI::App& bench = Add("bench", "Measure each rail from a peer", Bench);
    AddPeerFlags(bench, "The node to read from")->required();
    bench.add_option("--seconds", seconds_, "How long to measure each rail (default: 0.5)")
        ->type_name("SECONDS");

    CLI::App& certs = Add("certs", "Make a CA, and a certificate for --tls-dir; needs no daemon",
                          MakeCertificates);
    certs.add_option("DIR", arguments_.path, "The folder to write in")->required();
    certs.add_flag("--renew", arguments_.renew, "Replace the certificate, from the CA in DIR");
    certs.add_option("--days", days_, "How long the certificate lasts (default: 365)")
        ->type_name("N");
  }

  // Returns the command to run, or null after printing help or the release.
  absl::StatusOr<Command> Parse(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::Success& done) {
      app_.exit(done);
      return nullptr;
    } catch (const CLI::ParseError& error) {
      return InvalidArgument("%s; see rdmactl --help", error.what());
    }
    if (app_.get_subcommands().empty())
      return InvalidArgument("name a command; see rdmactl --help");
    const CLI::App* chosen = app_.get_subcommands().front();
    RDMAD_RETURN_IF_ERROR(Convert(*chosen));
    return commands_.at(chosen);
  }

  const Arguments& arguments() const { return arguments_; }

 private:
  CLI::App& Add(const char* name, const char* help, Command command) {
    CLI::App& app = *app_.add_subcommand(name, help);
    commands_[&app] = command;
    AddCommonFlags(app);
    return app;
  }

  void AddCommonFlags(CLI::App& app) {
    app.add_option("--socket", arguments_.connect.socket,
                   "The daemon's socket (default: RDMAD_SOCKET)")
        ->type_name("PATH");
    app.add_option("--namespace", arguments_.connect.name_space,
                   "Where model names live (default: RDMAD_NAMESPACE)")
        ->type_name("NAME");
    app.add_flag_callback("--json", [this] { arguments_.json = true; }, "Print one JSON object");
  }

  void AddModelAndVersion(CLI::App& app, const char* version_default) {
    app.add_option("MODEL", arguments_.model, "The model's name")->required();
    app.add_option("--version", version_, absl::StrCat("Its number (", version_default, ")"))
        ->type_name("N");
  }

  void AddTransferFlags(CLI::App& app, const char* path_name, const char* path_help,
                        const char* version_default) {
    AddModelAndVersion(app, version_default);
    app.add_option(path_name, arguments_.path, path_help)->required();
    app.add_option("--shard", shard_,
                   "Only rank R's share of N, cut as torch.chunk cuts dimension 0")
        ->type_name("R/N");
    app.add_option("--split", splits_, "Cut matching tensors on DIM instead, or not at all (none)")
        ->type_name("GLOB=DIM")
        ->allow_extra_args(false);
    AddTimeout(app);
  }

  void AddTimeout(CLI::App& app) {
    app.add_option("--timeout", timeout_, "How long to wait (default: 300)")->type_name("SECONDS");
  }

  void AddRun(CLI::App& app, const char* help) {
    app.add_option("--run", run_, absl::StrCat(help, " (default: RDMAD_RUN)"))->type_name("LABEL");
  }

  CLI::Option* AddPeerFlags(CLI::App& app, const char* peer_help) {
    app.add_option("--config", arguments_.config, "The daemon's settings, for when none runs")
        ->type_name("FILE");
    return app.add_option("--peer", arguments_.peer, peer_help)->type_name("NODE|HOST:PORT");
  }

  // Numbers are read here because CLI11 takes "010" for octal and wraps "-1" around.
  absl::Status Convert(const CLI::App& chosen) {
    const auto given = [&chosen](const char* name) {
      const CLI::Option* option = chosen.get_option_no_throw(name);
      return option != nullptr && option->count() > 0;
    };
    if (given("--version") && !absl::SimpleAtoi(version_, &arguments_.version.emplace())) {
      return InvalidArgument("--version %s is not a whole number from 0 up", Quote(version_));
    }
    for (size_t i = 0; given("TO") && i < compared_.size(); ++i) {
      if (absl::SimpleAtoi(compared_[i], &arguments_.versions[i])) continue;
      return InvalidArgument("version %s is not a whole number from 0 up", Quote(compared_[i]));
    }
    if (given("--run")) arguments_.run = run_;
    if (given("--timeout")) {
      if (!ParseSeconds(timeout_, arguments_.timeout) ||
          arguments_.timeout == absl::ZeroDuration()) {
        return InvalidArgument("--timeout %s is not a number of seconds above zero",
                               Quote(timeout_));
      }
    }
    if (given("--wait") && !ParseSeconds(wait_, arguments_.wait)) {
      return InvalidArgument("--wait %s is not a number of seconds", Quote(wait_));
    }
    if (given("--seconds") &&
        (!ParseSeconds(seconds_, arguments_.measure) ||
         arguments_.measure == absl::ZeroDuration() || arguments_.measure > absl::Seconds(10))) {
      return InvalidArgument("--seconds %s is not a number above 0 and up to 10", Quote(seconds_));
    }
    if (given("--days") && (!absl::SimpleAtoi(days_, &arguments_.days) || arguments_.days < 1 ||
                            arguments_.days > kMaxCertificateDays)) {
      return InvalidArgument("--days %s is not a whole number from 1 to %d", Quote(days_),
                             kMaxCertificateDays);
    }
    if (given("--peer") && arguments_.peer.empty())
      return InvalidArgument("--peer is empty; name a node");
    if ((given("PATH") || given("DIR") || given("FILE")) && arguments_.path.empty())
      return InvalidArgument("the path is empty; give one");
    RDMAD_ASSIGN_OR_RETURN(arguments_.sharding, Sharding::Parse(shard_, splits_));
    return absl::OkStatus();
  }

  static bool ParseSeconds(const std::string& text, absl::Duration& duration) {
    double seconds = 0;
    if (!absl::SimpleAtod(text, &seconds) || !std::isfinite(seconds) || seconds < 0) return false;
    duration = absl::Seconds(seconds);
    return true;
  }

  CLI::App app_{"Moves and inspects model weights through this node's rdmad.", "rdmactl"};
  std::map<const CLI::App*, Command> commands_;
  Arguments arguments_;

  std::string version_;
  std::array<std::string, 2> compared_;
  std::string run_;
  std::string timeout_;
  std::string wait_;
  std::string seconds_;
  std::string days_;
  std::string shard_;
  std::vector<std::string> splits_;
};

// Escapes to ASCII, so that a name cannot inject control sequences into the terminal.
std::string Dump(const Json& json) {
  return json.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

int Print(const std::string& text, int exit_code) {
  if (absl::PrintF("%s", text) >= 0 && fflush(stdout) == 0) return exit_code;
  Complain(ErrnoError(errno, "cannot write the output").message());
  return kExitFailure;
}

int Run(int argc, char** argv) {
  CommandLine line;
  const absl::StatusOr<Command> command = line.Parse(argc, argv);
  if (command.ok() && *command == nullptr) return 0;
  const absl::StatusOr<Output> output =
      command.ok() ? (*command)(line.arguments()) : command.status();
  if (output.ok()) {
    const int exit_code = Print(line.arguments().json ? Dump(output->json) : output->text,
                                output->failure ? kExitFailure : 0);
    if (!output->failure.value_or("").empty()) Complain(*output->failure);
    return exit_code;
  }

  Complain(output.status().message());
  const Json error = {{"error",
                       {{"code", absl::StatusCodeToString(output.status().code())},
                        {"message", std::string(output.status().message())}}}};
  return Print(line.arguments().json ? Dump(error) : "", command.ok() ? kExitFailure : kExitUsage);
}

}  // namespace
}  // namespace rdmad::ctl

int main(int argc, char** argv) {
  try {
    return rdmad::ctl::Run(argc, argv);
  } catch (const std::exception& error) {
    rdmad::ctl::Complain(error.what());
    return rdmad::ctl::kExitFailure;
  }
}
