#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/mutex.h"
#include "common/pem.h"

namespace rdmad::edge {

// A folder of certificates, which is reloaded when it changes. Broken or half-written files never
// replace working ones.
class TlsFolder {
 public:
  enum class Use : uint8_t { kPeers, kEtcd };

  static absl::StatusOr<std::unique_ptr<TlsFolder>> Open(const std::string& path, Use use);
  ~TlsFolder();

  // Call once. It starts the reloading thread, which Open does not, so that the process can still
  // fork after Open.
  void StartFollowing();

  // The last valid files. Thread-safe, and does no I/O.
  std::shared_ptr<const TlsFiles> files() const;

  // An error once the certificate has expired. Thread-safe.
  absl::Status CheckExpiry() const;

 private:
  struct Span {
    absl::Time from = absl::InfinitePast();
    absl::Time until = absl::InfiniteFuture();
  };

  TlsFolder(std::string path, Use use);
  absl::StatusOr<TlsFiles> Read() const;
  absl::StatusOr<Span> Check(const TlsFiles& files) const;
  absl::Status Reload();
  std::string Trouble(const absl::Status& reloaded) const;
  void Follow();

  const std::string path_;
  const Use use_;
  const std::string title_;  // As in "--tls-dir '/etc/rdmad'".

  mutable Mutex mutex_;
  std::shared_ptr<const TlsFiles> files_ ABSL_GUARDED_BY(mutex_);
  Span valid_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  CondVar stop_;
  std::thread thread_;
};

}  // namespace rdmad::edge
