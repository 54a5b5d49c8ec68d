#include "daemon/edge/tls_folder.h"

#include <openssl/err.h>
#include <openssl/x509v3.h>

#include <chrono>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "common/pem.h"
#include "common/status.h"
#include "common/text.h"
#include "common/thread_pool.h"
#include "daemon/base/log.h"

namespace rdmad::edge {
namespace {

// Polling notices every kind of change, including swapped symbolic links and other hosts' writes.
constexpr absl::Duration kPollInterval = absl::Seconds(1);

// OpenSSL's name for 112 bits, below which the distributions' TLS refuses a key.
constexpr int kSecurityLevel = 2;

void FreeStack(STACK_OF(X509) * stack) { sk_X509_free(stack); }

// Verifies the chain as a peer with the same CA will.
absl::Status Verify(const std::vector<Certificate>& chain, const std::vector<Certificate>& cas,
                    int purpose) {
  const Owned<X509_STORE, X509_STORE_free> store(X509_STORE_new());
  const Owned<STACK_OF(X509), FreeStack> untrusted(sk_X509_new_null());
  const Owned<X509_STORE_CTX, X509_STORE_CTX_free> context(X509_STORE_CTX_new());
  if (store == nullptr || untrusted == nullptr || context == nullptr ||
      X509_STORE_CTX_init(context.get(), store.get(), chain[0].get(), untrusted.get()) != 1) {
    return ResourceExhausted("OpenSSL is out of memory");
  }
  for (const Certificate& ca : cas) X509_STORE_add_cert(store.get(), ca.get());
  for (const Certificate& link : chain) sk_X509_push(untrusted.get(), link.get());
  X509_STORE_CTX_set_purpose(context.get(), purpose);
  X509_VERIFY_PARAM_set_auth_level(X509_STORE_CTX_get0_param(context.get()), kSecurityLevel);
  if (X509_verify_cert(context.get()) == 1) return absl::OkStatus();

  const int error = X509_STORE_CTX_get_error(context.get());
  if (error == X509_V_ERR_INVALID_PURPOSE) {
    return FailedPrecondition("%s must allow both serverAuth and clientAuth", kCertificateFile);
  }
  return FailedPrecondition("%s is not vouched for by %s (%s)", kCertificateFile, kCaFile,
                            X509_verify_cert_error_string(error));
}

absl::Status CheckForPeers(const std::vector<Certificate>& chain,
                           const std::vector<Certificate>& cas) {
  RDMAD_RETURN_IF_ERROR(Verify(chain, cas, X509_PURPOSE_SSL_SERVER));
  RDMAD_RETURN_IF_ERROR(Verify(chain, cas, X509_PURPOSE_SSL_CLIENT));
  if (X509_check_host(chain[0].get(), kDaemonDnsName, 0, 0, nullptr) == 1) return absl::OkStatus();
  return FailedPrecondition("%s lacks the DNS name '%s'", kCertificateFile, kDaemonDnsName);
}

}  // namespace

TlsFolder::TlsFolder(std::string path, Use use)
    : path_(std::move(path)),
      use_(use),
      title_(absl::StrCat(use == Use::kPeers ? "--tls-dir " : "--etcd-tls-dir ", Quote(path_))) {}

absl::StatusOr<std::unique_ptr<TlsFolder>> TlsFolder::Open(const std::string& path, Use use) {
  std::unique_ptr<TlsFolder> folder(new TlsFolder(path, use));
  RDMAD_RETURN_IF_ERROR(WithAdvice(
      WithContext(folder->Reload(), folder->title_),
      use == Use::kPeers
          ? "It needs ca.crt, tls.crt and tls.key, which `rdmactl certs` makes and renews"
          : "It needs etcd's ca.crt, and tls.crt and tls.key if etcd checks its clients"));
  return folder;
}

void TlsFolder::StartFollowing() {
  thread_ = StartThread("rdmad-certs", [this] { Follow(); });
}

TlsFolder::~TlsFolder() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  stop_.NotifyOne();
  if (thread_.joinable()) thread_.join();
}

std::shared_ptr<const TlsFiles> TlsFolder::files() const {
  const MutexLock lock(mutex_);
  return files_;
}

absl::Status TlsFolder::CheckExpiry() const {
  const MutexLock lock(mutex_);
  if (absl::Now() < valid_.until) return absl::OkStatus();
  return FailedPrecondition("this node's certificate, from %s, expired at %s; renew it", title_,
                            FormatDate(valid_.until));
}

absl::StatusOr<TlsFiles> TlsFolder::Read() const {
  TlsFiles read;
  RDMAD_ASSIGN_OR_RETURN(read.ca, ReadPemFile(path_, kCaFile));
  const absl::StatusOr<std::string> certificate = ReadPemFile(path_, kCertificateFile);
  const absl::StatusOr<std::string> key = ReadPemFile(path_, kKeyFile);
  // etcd's client certificate is optional, unless one was loaded before: both files may be missing
  // in the middle of an update.
  const bool optional = use_ == Use::kEtcd && (files() == nullptr || files()->key.empty());
  if (optional && absl::IsNotFound(certificate.status()) && absl::IsNotFound(key.status())) {
    return read;
  }
  RDMAD_ASSIGN_OR_RETURN(read.certificate, certificate);
  RDMAD_ASSIGN_OR_RETURN(read.key, key);
  if (read.key.empty()) return InvalidArgument("%s is empty", kKeyFile);
  return read;
}

absl::StatusOr<TlsFolder::Span> TlsFolder::Check(const TlsFiles& files) const {
  const absl::Cleanup forget_errors = ERR_clear_error;
  RDMAD_ASSIGN_OR_RETURN(const auto cas, ParseCertificates(files.ca, kCaFile));
  if (files.key.empty()) return Span{};
  RDMAD_ASSIGN_OR_RETURN(const auto chain, ParseCertificates(files.certificate, kCertificateFile));
  RDMAD_ASSIGN_OR_RETURN(const PrivateKey key, ParsePrivateKey(files.key, kKeyFile));
  if (X509_check_private_key(chain[0].get(), key.get()) != 1) {
    return FailedPrecondition("%s is not the key of %s", kKeyFile, kCertificateFile);
  }
  RDMAD_RETURN_IF_ERROR(CheckDates(*chain[0], kCertificateFile));
  // etcd may trust a different CA for its clients than the CA that signed its own certificate.
  if (use_ == Use::kPeers) RDMAD_RETURN_IF_ERROR(CheckForPeers(chain, cas));
  return Span{ValidFrom(*chain[0]), ValidUntil(*chain[0])};
}

absl::Status TlsFolder::Reload() {
  RDMAD_ASSIGN_OR_RETURN(TlsFiles read, Read());
  const std::shared_ptr<const TlsFiles> old = files();
  if (old != nullptr && *old == read) return absl::OkStatus();
  RDMAD_ASSIGN_OR_RETURN(const Span valid, Check(read));
  {
    const MutexLock lock(mutex_);
    files_ = std::make_shared<TlsFiles>(std::move(read));
    valid_ = valid;
  }
  if (old != nullptr) LogInfo("%s: loaded new certificates", title_);
  return absl::OkStatus();
}

std::string TlsFolder::Trouble(const absl::Status& reloaded) const {
  std::string trouble(CheckExpiry().message());
  const MutexLock lock(mutex_);
  if (trouble.empty() && valid_.until - absl::Now() < (valid_.until - valid_.from) / 10) {
    trouble = absl::StrCat(title_, ": the certificate expires at ", FormatDate(valid_.until),
                           "; renew it");
  }
  if (reloaded.ok()) return trouble;
  return absl::StrCat(title_, ": ", reloaded.message(), "; keeping the certificates from before",
                      trouble.empty() ? "" : ". ", trouble);
}

void TlsFolder::Follow() {
  std::string logged;
  while (true) {
    {
      const MutexLock lock(mutex_);
      const auto stopping = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return stopping_; };
      if (stop_.WaitFor(mutex_, kPollInterval, stopping)) return;
    }
    const std::string trouble = Trouble(Reload());
    if (std::exchange(logged, trouble) != trouble && !trouble.empty()) LogWarning("%s", trouble);
  }
}

}  // namespace rdmad::edge
