#pragma once

#include <openssl/types.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>

#include "common/mutex.h"
#include "common/pem.h"
#include "common/units.h"
#include "transports/tcp/stream.h"

namespace rdmad::tcp {

// Makes streams that speak TLS 1.3 only. Each end must show a daemon's certificate, from a CA that
// the other trusts. Thread-safe.
class Tls {
 public:
  // Returns the current certificates and key. It is called for each connection, and must not block.
  using Source = std::function<std::shared_ptr<const TlsFiles>()>;

  enum class Role : uint8_t { kReader, kHolder };

  // One AES-GCM key is safe for 2^24.5 full records, or 362 GiB (RFC 8446, section 5.5), and a
  // connection lasts for a whole training run.
  static constexpr uint64_t kBytesPerKey = 16 * kGiB;

  explicit Tls(Source source, uint64_t bytes_per_key = kBytesPerKey)
      : source_(std::move(source)), bytes_per_key_(bytes_per_key) {}

  absl::StatusOr<std::unique_ptr<Stream>> Wrap(UniqueFd socket, Role role);

 private:
  absl::StatusOr<std::shared_ptr<SSL_CTX>> CurrentContext();

  const Source source_;
  const uint64_t bytes_per_key_;
  Mutex mutex_;
  std::shared_ptr<const TlsFiles> files_ ABSL_GUARDED_BY(mutex_);  // What `context_` was made from.
  std::shared_ptr<SSL_CTX> context_ ABSL_GUARDED_BY(mutex_);
};

// A stream under `tls`, or a clear one if that is null.
absl::StatusOr<std::unique_ptr<Stream>> OpenStream(UniqueFd socket, Tls* tls, Tls::Role role);

}  // namespace rdmad::tcp
