#include "transports/tcp/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include <span>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "common/status.h"
#include "transports/finding.h"
#include "transports/tcp/tls_stream.h"

namespace rdmad::tcp {
namespace {

// TLS 1.3's usual ciphers. AES-128 comes first, because it has the fewest rounds and is the
// fastest.
constexpr const char* kCiphers =
    "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256";

// Converts the result of an OpenSSL call that returns 1 on success.
absl::Status CheckSetUp(int64_t result) {
  if (result == 1) return absl::OkStatus();
  const char* reason = ERR_reason_error_string(ERR_peek_last_error());
  return Diagnose(Problem::kTlsFailed,
                  Unavailable("OpenSSL cannot set up TLS for the data port (%s)",
                              reason == nullptr ? "no reason" : reason));
}

absl::Status SetIdentity(SSL_CTX* context, const TlsFiles& files) {
  RDMAD_ASSIGN_OR_RETURN(const auto chain, ParseCertificates(files.certificate, kCertificateFile));
  RDMAD_ASSIGN_OR_RETURN(const PrivateKey key, ParsePrivateKey(files.key, kKeyFile));
  RDMAD_RETURN_IF_ERROR(CheckSetUp(SSL_CTX_use_certificate(context, chain.front().get())));
  for (const Certificate& link : std::span(chain).subspan(1)) {
    RDMAD_RETURN_IF_ERROR(CheckSetUp(SSL_CTX_add1_chain_cert(context, link.get())));
  }
  return CheckSetUp(SSL_CTX_use_PrivateKey(context, key.get()));
}

absl::Status SetTrust(SSL_CTX* context, const TlsFiles& files) {
  RDMAD_ASSIGN_OR_RETURN(const auto cas, ParseCertificates(files.ca, kCaFile));
  for (const Certificate& ca : cas) {
    RDMAD_RETURN_IF_ERROR(
        CheckSetUp(X509_STORE_add_cert(SSL_CTX_get_cert_store(context), ca.get())));
  }
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  return CheckSetUp(X509_VERIFY_PARAM_set1_host(SSL_CTX_get0_param(context), kDaemonDnsName, 0));
}

absl::StatusOr<std::shared_ptr<SSL_CTX>> NewContext(const TlsFiles& files) {
  std::shared_ptr<SSL_CTX> context(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  if (context == nullptr) return CheckSetUp(0);
  RDMAD_RETURN_IF_ERROR(CheckSetUp(SSL_CTX_set_min_proto_version(context.get(), TLS1_3_VERSION)));
  RDMAD_RETURN_IF_ERROR(CheckSetUp(SSL_CTX_set_ciphersuites(context.get(), kCiphers)));
  // No session is resumed, so every connection's certificates are checked afresh.
  RDMAD_RETURN_IF_ERROR(CheckSetUp(SSL_CTX_set_num_tickets(context.get(), 0)));
  SSL_CTX_set_session_cache_mode(context.get(), SSL_SESS_CACHE_OFF);
  RDMAD_RETURN_IF_ERROR(SetIdentity(context.get(), files));
  RDMAD_RETURN_IF_ERROR(SetTrust(context.get(), files));
  return context;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Stream>> Tls::Wrap(UniqueFd socket, Role role) {
  const absl::Cleanup forget_errors = ERR_clear_error;
  RDMAD_ASSIGN_OR_RETURN(const std::shared_ptr<SSL_CTX> context, CurrentContext());
  TlsSession session(SSL_new(context.get()));
  if (session == nullptr) return CheckSetUp(0);
  if (role == Role::kHolder) {
    SSL_set_accept_state(session.get());
  } else {
    SSL_set_connect_state(session.get());
  }
  return NewTlsStream(std::move(socket), std::move(session), bytes_per_key_);
}

absl::StatusOr<std::shared_ptr<SSL_CTX>> Tls::CurrentContext() {
  const MutexLock lock(mutex_);
  if (std::shared_ptr<const TlsFiles> files = source_(); files != files_) {
    RDMAD_ASSIGN_OR_RETURN(context_, NewContext(*files));
    files_ = std::move(files);
  }
  return context_;
}

absl::StatusOr<std::unique_ptr<Stream>> OpenStream(UniqueFd socket, Tls* tls, Tls::Role role) {
  if (tls == nullptr) return NewClearStream(std::move(socket));
  return tls->Wrap(std::move(socket), role);
}

}  // namespace rdmad::tcp
