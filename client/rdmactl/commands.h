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
  std::array<uint64_t, 2> versions = {};  // To compare.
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

// A command's result, both for programs and for people.
struct Output {
  Json json;
  std::string text;
  std::optional<std::string> failure;  // With what to add on standard error, if anything.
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
