#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "client/session/connection.h"
#include "common/clock.h"

namespace rdmad::session {

// A stage, a subscription or a pin, which the daemon keeps until this is destroyed (PINNED).
class Loan {
 public:
  Loan(std::shared_ptr<Connection> connection, uint64_t id)
      : connection_(std::move(connection)), id_(id) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() { connection_->Release(id_, install_); }

  const std::shared_ptr<Connection>& connection() const { return connection_; }
  uint64_t id() const { return id_; }
  void MarkInstalled(absl::Time began) { install_ = {began, MonotonicNow()}; }

  // Reports a marked install now. Otherwise the daemon hears of it only when the loan ends.
  void TellOfInstall() {
    if (const auto install = std::exchange(install_, {})) connection_->TellOfInstall(id_, *install);
  }

 private:
  const std::shared_ptr<Connection> connection_;
  const uint64_t id_;
  std::optional<Connection::Install> install_;
};

}  // namespace rdmad::session
