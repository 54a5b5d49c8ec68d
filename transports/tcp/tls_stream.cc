#include "transports/tcp/tls_stream.h"

#include <openssl/err.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "common/status.h"
#include "common/units.h"
#include "transports/finding.h"

namespace rdmad::tcp {
namespace {

// The most that one call encrypts or decrypts, so that a poller's other connections get a turn.
constexpr size_t kTurnBytes = 1 * kMiB;

// A system call for each 16 KiB record would be slow, so the direction that carries weights has a
// buffer of ciphertext. OpenSSL's own read-ahead is no good: after each record, it memmoves all the
// rest.
constexpr int kHolderSendBytes = 264 * kKiB;  // Sixteen records, with their tags.
constexpr int kReaderReceiveBytes = 66 * kKiB;

class TlsStream final : public Stream {
 public:
  TlsStream(UniqueFd socket, TlsSession session, uint64_t bytes_per_key)
      : Stream(std::move(socket)), session_(std::move(session)), bytes_per_key_(bytes_per_key) {}

  absl::StatusOr<size_t> Send(std::span<const std::byte> data, bool more) override {
    ERR_clear_error();
    size_t total = 0;
    while (total < std::min(data.size(), kTurnBytes)) {
      size_t sent = 0;
      if (SSL_write_ex(ssl(), &data[total], data.size() - total, &sent) != 1) {
        RDMAD_RETURN_IF_ERROR(CheckOnlyWaiting());
        return total;
      }
      total += sent;
      RDMAD_RETURN_IF_ERROR(WearKey(sent));
    }
    if (total == data.size() && !more) RDMAD_RETURN_IF_ERROR(Flush());
    return total;
  }

  absl::StatusOr<size_t> SendSlice(const Slice& slice) override {
    return Send(slice.bytes(), /*more=*/false);
  }

  absl::StatusOr<size_t> Receive(std::span<std::byte> data) override {
    ERR_clear_error();
    RDMAD_RETURN_IF_ERROR(Flush());
    size_t total = 0;
    while (total < std::min(data.size(), kTurnBytes)) {
      size_t received = 0;
      if (SSL_read_ex(ssl(), &data[total], data.size() - total, &received) != 1) {
        RDMAD_RETURN_IF_ERROR(CheckOnlyWaiting());
        holds_input_ = false;  // At most a partial record is buffered, which must wait for more.
        return total;
      }
      total += received;
    }
    holds_input_ = SSL_pending(ssl()) > 0 || BIO_ctrl_pending(buffer()) > 0;
    return total;
  }

  Poller::Next WaitFor(Poller::Next wanted) const override {
    if (SSL_in_init(ssl()) != 0) {
      if (SSL_want_read(ssl())) return Poller::Next::kReadable;
      if (SSL_want_write(ssl())) return Poller::Next::kWritable;
    }
    // Buffered input raises no socket event, so also wait for writability, which triggers a step.
    const bool has_work = holds_input_ || BIO_ctrl_wpending(buffer()) > 0;
    return wanted == Poller::Next::kReadable && has_work ? Poller::Next::kEither : wanted;
  }

 private:
  SSL* ssl() const { return session_.get(); }
  BIO* buffer() const { return SSL_get_rbio(ssl()); }

  // Sends as much of the buffer as the socket takes.
  absl::Status Flush() {
    if (BIO_flush(buffer()) == 1 || BIO_should_retry(buffer())) return absl::OkStatus();
    return ErrnoError(errno, "the data connection broke");
  }

  // Counts bytes against the key, and updates it when due. OpenSSL never does that by itself.
  absl::Status WearKey(size_t sent_bytes) {
    sent_with_key_ += sent_bytes;
    if (sent_with_key_ < bytes_per_key_) return absl::OkStatus();
    sent_with_key_ = 0;
    return SSL_key_update(ssl(), SSL_KEY_UPDATE_NOT_REQUESTED) == 1 ? absl::OkStatus() : Failure();
  }

  // Call after an SSL call that moved nothing. Returns OK if it only has to wait for the socket.
  absl::Status CheckOnlyWaiting() const {
    const int error_number = errno;
    switch (SSL_get_error(ssl(), 0)) {
      case SSL_ERROR_WANT_READ:
      case SSL_ERROR_WANT_WRITE:
        return absl::OkStatus();
      case SSL_ERROR_ZERO_RETURN:
        return Unavailable("the peer closed the data connection");
      case SSL_ERROR_SYSCALL:
        return ErrnoError(error_number, "the data connection broke");
      default:
        return Failure();
    }
  }

  absl::Status Failure() const {
    const absl::Cleanup forget_errors = ERR_clear_error;
    if (const auto verdict = SSL_get_verify_result(ssl()); verdict != X509_V_OK) {
      return Diagnose(Problem::kTlsFailed,
                      Unavailable("the certificate of the data port was refused (%s)",
                                  X509_verify_cert_error_string(verdict)));
    }
    const auto error = ERR_peek_last_error();
    if (ERR_GET_REASON(error) == SSL_R_DECRYPTION_FAILED_OR_BAD_RECORD_MAC) {
      return Diagnose(Problem::kCorruptData,
                      DataLoss("encrypted bytes were changed on their way, and were not used"));
    }
    const char* reason = ERR_reason_error_string(error);
    return Diagnose(Problem::kTlsFailed, Unavailable("TLS failed on the data connection (%s)",
                                                     reason == nullptr ? "no reason" : reason));
  }

  const TlsSession session_;
  const uint64_t bytes_per_key_;
  uint64_t sent_with_key_ = 0;
  bool holds_input_ = false;  // Bytes are buffered that Receive has not tried to decrypt yet.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Stream>> NewTlsStream(UniqueFd socket, TlsSession session,
                                                     uint64_t bytes_per_key) {
  absl::Status no_memory = ResourceExhausted("OpenSSL is out of memory");
  BIO* const buffer = BIO_new(BIO_f_buffer());
  if (buffer == nullptr) return no_memory;
  SSL_set_bio(session.get(), buffer, buffer);  // The session now owns the buffer's whole BIO chain.
  BIO* const wire = BIO_new_socket(socket.get(), BIO_NOCLOSE);
  if (wire == nullptr) return no_memory;
  BIO_push(buffer, wire);
  const auto sized = SSL_is_server(session.get()) == 1
                         ? BIO_set_write_buffer_size(buffer, kHolderSendBytes)
                         : BIO_set_read_buffer_size(buffer, kReaderReceiveBytes);
  if (sized != 1) return no_memory;

  // Let a write return after each record, and be retried from another address.
  SSL_set_mode(session.get(), SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
  // Every message has a known length, so truncation is detected without TLS's close_notify.
  SSL_set_options(session.get(), SSL_OP_IGNORE_UNEXPECTED_EOF);
  return std::make_unique<TlsStream>(std::move(socket), std::move(session), bytes_per_key);
}

}  // namespace rdmad::tcp
