// Pushes a small matrix from two ranks, cut by rows, and pulls its right half. Needs a daemon:
//
//   build/bin/rdmad & build/bin/rdmad-example

#include <array>
#include <iostream>

#include "rdmad/client.h"

namespace {

absl::Status Run() {
  absl::StatusOr<rdmad::Client> client = rdmad::Client::Connect();
  if (!client.ok()) return client.status();

  // In a real job each rank is a process of its own.
  std::array<std::array<float, 4>, 2> rows = {{{1, 2, 3, 4}, {5, 6, 7, 8}}};
  uint64_t version = 0;
  for (int rank = 0; rank < 2; ++rank) {
    const rdmad::Shard row = {.name = "weight",
                              .dtype = rdmad::DType::kF32,
                              .data = rows.at(rank).data(),
                              .shape = {1, 4},
                              .global_shape = {2, 4},
                              .offset = {rank, 0}};
    const auto push = client->Push("example", {row}, {.rank = rank, .world_size = 2});
    if (!push.ok()) return push.status();
    version = push->version();
  }

  std::array<float, 4> half = {};
  const rdmad::Shard columns = {.name = "weight",
                                .dtype = rdmad::DType::kF32,
                                .data = half.data(),
                                .shape = {2, 2},
                                .global_shape = {2, 4},
                                .offset = {0, 2}};
  const auto report = client->Pull("example", {columns}, {.version = version});
  if (!report.ok()) return report.status();

  std::cout << "version " << report->version << ":";
  for (const float value : half) std::cout << ' ' << value;
  std::cout << '\n';
  return client->Close();
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
