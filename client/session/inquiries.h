#pragma once

// Calls that ask about a model's versions and readers, and move no weights.

#include <memory>
#include <string>
#include <vector>

#include "client/session/client_state.h"

namespace rdmad::session {

absl::StatusOr<v1::VersionQuery> MakeQuery(const ModelHistory& model, const PullOptions& options);

absl::StatusOr<VersionContents> Describe(ClientState& client, const std::string& model,
                                         const PullOptions& options);

struct Pinned {
  std::shared_ptr<Connection> connection;
  v1::PinResponse pin;
};
absl::StatusOr<Pinned> PinVersion(ClientState& client, const std::string& model,
                                  const PullOptions& options);

absl::StatusOr<std::vector<VersionInfo>> ListVersions(ClientState& client,
                                                      const std::string& model);
absl::StatusOr<std::vector<ReaderInfo>> ListReaders(ClientState& client, const std::string& model);

absl::Status WaitInstalled(ClientState& client, const std::string& model, uint64_t version,
                           const WaitInstalledOptions& options);

absl::Status Remove(ClientState& client, const std::string& model, std::optional<uint64_t> version);

}  // namespace rdmad::session
