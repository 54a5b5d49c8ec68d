// Pushes through the daemon at the first socket, and pulls through the one at the second.

#include <rdmad/client.h>

#include <array>
#include <iostream>

namespace {

absl::Status Sync(const char* from, const char* to) {
  absl::StatusOr<rdmad::Client> trainer = rdmad::Client::Connect({from});
  if (!trainer.ok()) return trainer.status();
  absl::StatusOr<rdmad::Client> server = rdmad::Client::Connect({to});
  if (!server.ok()) return server.status();

  std::array<float, 4> values = {1, 2, 3, 4};
  const rdmad::Shard shard = {"weight", rdmad::DType::kF32, values.data(), {4}};
  if (const auto push = trainer->Push("policy", {shard}); !push.ok()) return push.status();
  values = {};
  const auto report = server->Pull("policy", {shard});
  if (!report.ok()) return report.status();

  std::cout << rdmad::DTypeName(shard.dtype);
  for (const float value : values) std::cout << ' ' << value;
  std::cout << " over " << report->bytes_by_transport.begin()->first << '\n';
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  const absl::Status status =
      argc == 3 ? Sync(argv[1], argv[2]) : absl::InvalidArgumentError("name two sockets");
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
