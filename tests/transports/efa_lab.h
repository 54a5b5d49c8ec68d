#pragma once

// A fixture for ports on a modelled host with many EFA devices, each of which stands for a node.

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <future>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "common/clock.h"
#include "common/environment.h"
#include "tests/support/matchers.h"
#include "transports/discovery/inventory.h"
#include "transports/libfabric/libfabric_transport.h"
#include "transports/pin_ledger.h"
#include "transports/probe.h"

namespace rdmad::test {

// Making the transport forks, which the provider allows only before its first use. So each test
// needs a process of its own.
class Efa : public testing::Test {
 protected:
  using Pending = std::shared_future<absl::Status>;

  struct Link {
    std::unique_ptr<Channel> channel;
    Accepted accepted;
    Grant grant;  // Of `pattern`.
  };

  void Start(absl::Duration stall_timeout = absl::Seconds(3)) {
    transport_ = NewLibfabricTransport(std::make_shared<Inventory>(DeviceFilter()),
                                       std::make_shared<PinLedger>(8 * kGiB),
                                       {.stall_timeout = stall_timeout});
    reader = Open(0);
    holder = Open(1);
  }

  static std::string NameOf(int device) { return absl::StrFormat("efa%02d", device); }

  std::shared_ptr<Port> Open(int device) {
    return Must(transport_->Open(NameOf(device) + ":1",
                                 [this](const absl::Status& /*cause*/) { ++port_failures; }));
  }

  Link Connect(Port& from, Port& to) const {
    Link link = {Must(from.Dial(1))};
    link.accepted = Must(to.Accept(link.channel->address()));
    EXPECT_TRUE(Succeeds(link.channel->Connect(link.accepted.address, "")));
    link.grant = Must(to.Expose(pattern));
    return link;
  }

  static Slice Target(Port& port, uint64_t size_bytes) {
    const Slice target = Slice::Of(Must(Segment::Create(Segment::kUnlisted, size_bytes)));
    EXPECT_TRUE(Succeeds(port.Register(target).status()));
    return target;
  }

  static Pending StartRead(const Link& link, const Slice& target) {
    std::promise<absl::Status> promise;
    Pending pending = promise.get_future();
    link.channel->Read(link.grant.remote, target,
                       [promise = std::move(promise)](absl::Status result) mutable {
                         promise.set_value(std::move(result));
                       });
    return pending;
  }

  static bool HasEnded(const Pending& read) {
    return read.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }

  static bool Eventually(absl::FunctionRef<bool()> condition) {
    const absl::Time deadline = MonotonicNow() + absl::Seconds(30);
    while (!condition() && MonotonicNow() < deadline) absl::SleepFor(absl::Milliseconds(1));
    return condition();
  }

  static absl::Status Wait(const Pending& read) {
    if (Eventually([&] { return HasEnded(read); })) return read.get();
    ADD_FAILURE() << "a read never ended";
    return absl::InternalError("unfinished");
  }

  // Reads the pattern's start into `reader`, and compares.
  absl::Status Check(const Link& link, uint64_t size_bytes = 50'000) const {
    const Slice target = Target(*reader, size_bytes);
    const absl::Status read = Wait(StartRead(link, target));
    const bool equal = std::ranges::equal(target.bytes(), pattern.bytes().first(size_bytes));
    return !read.ok() || equal ? read : absl::DataLossError("other bytes came");
  }

  // Sets a field of hosts.py's Nic.
  static void Change(int device, const char* field, const nlohmann::json& value) {
    const std::string path = GetVariable("MODELLED_HOST");
    nlohmann::json profile = nlohmann::json::parse(std::ifstream(path));
    profile["nics"][device][field] = value;
    std::ofstream(path + ".new") << profile;
    // The double goes by the file's time, which the kernel would round.
    std::filesystem::last_write_time(path + ".new", std::chrono::file_clock::now());
    std::filesystem::rename(path + ".new", path);
  }

  static nlohmann::json Profile() {
    return nlohmann::json::parse(std::ifstream(GetVariable("MODELLED_HOST")));
  }

  // The number in each of the double's log lines about a device that start with `word`.
  static std::vector<int64_t> Logged(const std::string& word, int device) {
    const std::string start = word + " " + NameOf(device) + " ";
    std::ifstream log(Profile()["folder"].get<std::string>() + "/log");
    std::vector<int64_t> numbers;
    for (std::string line; std::getline(log, line);) {
      if (line.starts_with(start)) numbers.push_back(std::stoll(line.substr(start.size())));
    }
    return numbers;
  }

  const Slice pattern = Must(NewProbePattern(kMiB));
  std::atomic<int> port_failures = 0;
  std::shared_ptr<Port> reader, holder;

 private:
  std::unique_ptr<Transport> transport_;
};

}  // namespace rdmad::test
