#pragma once

#include <array>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "client/rdmactl/sharding.h"
#include "rdmad/client.h"

namespace rdmad::ctl {

using Json = nlohmann::ordered_json;

inline constexpr int kMaxCertificateDays = 3650;  // A new CA lasts this long.

// The command line, validated. Each command reads the fields that it has flags for.
struct Arguments {
  ConnectOptions connect;
  std::string model;
  std::string path;
  std::optional<uint64_t> version;
  std::array<uint64_t, 2> versions = {};  // The two versions for `diff`.
  std::optional<std::string> run;
  bool force = false;
  bool all = false;  // Every namespace.
  int keep = 0;
  Sharding sharding;
  absl::Duration timeout = absl::Minutes(5);
  absl::Duration wait;
  std::string peer;
  std::string config;
  bool require_rdma = false;
  absl::Duration measure = absl::Milliseconds(500);
  int days = 365;
  bool renew = false;
  bool json = false;
};

// A command's result, as JSON and as text.
struct Output {
  Json json;
  std::string text;

  // Set if the command failed. If not empty, it is printed on standard error.
  std::optional<std::string> failure;
};

absl::StatusOr<Output> Push(const Arguments& arguments);
absl::StatusOr<Output> Pull(const Arguments& arguments);

absl::StatusOr<Output> ListVersions(const Arguments& arguments);
absl::StatusOr<Output> Describe(const Arguments& arguments);
absl::StatusOr<Output> Diff(const Arguments& arguments);
absl::StatusOr<Output> Remove(const Arguments& arguments);
absl::StatusOr<Output> ShowStatus(const Arguments& arguments);
absl::StatusOr<Output> Top(const Arguments& arguments);
absl::StatusOr<Output> WriteTimeline(const Arguments& arguments);
absl::StatusOr<Output> Trim(const Arguments& arguments);

absl::StatusOr<Output> ListDevices(const Arguments& arguments);
absl::StatusOr<Output> ListPeers(const Arguments& arguments);
absl::StatusOr<Output> Doctor(const Arguments& arguments);
absl::StatusOr<Output> Bench(const Arguments& arguments);

absl::StatusOr<Output> MakeCertificates(const Arguments& arguments);

}  // namespace rdmad::ctl
