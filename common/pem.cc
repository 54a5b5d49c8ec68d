#include "common/pem.h"

#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <unistd.h>

#include <cerrno>
#include <ctime>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "common/status.h"
#include "common/unique_fd.h"
#include "common/units.h"

namespace rdmad {
namespace {

constexpr size_t kMaxFileBytes = 1 * kMiB;

int NoPassphrase(char* /*buffer*/, int /*size*/, int /*writing*/, void* /*data*/) { return -1; }

Owned<BIO, BIO_free> ReaderOf(const std::string& text) {
  return Owned<BIO, BIO_free>(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
}

absl::Time ToTime(const ASN1_TIME* time) {
  tm fields = {};
  if (ASN1_TIME_to_tm(time, &fields) != 1) return absl::UnixEpoch();
  return absl::FromTM(fields, absl::UTCTimeZone());
}

}  // namespace

absl::StatusOr<std::string> ReadPemFile(const std::filesystem::path& folder, const char* name) {
  const std::string what = absl::StrCat("cannot read ", name);
  // Without O_NONBLOCK, a pipe of that name would hang the caller.
  const UniqueFd file(open((folder / name).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file.valid()) return ErrnoError(errno, what);
  std::string text;
  std::string block(kPageBytes, '\0');
  while (text.size() <= kMaxFileBytes) {
    const ssize_t size = read(file.get(), block.data(), block.size());
    if (size < 0) return ErrnoError(errno, what);
    if (size == 0) return text;
    text.append(block, 0, size);
  }
  return InvalidArgument("%s is over %s", name, FormatBytes(kMaxFileBytes));
}

absl::StatusOr<std::vector<Certificate>> ParseCertificates(const std::string& pem,
                                                           const char* name) {
  // gRPC would mistake what is left in this thread's OpenSSL error queue for its own errors.
  const absl::Cleanup forget_errors = ERR_clear_error;
  const auto reader = ReaderOf(pem);
  std::vector<Certificate> certificates;
  while (X509* next = PEM_read_bio_X509(reader.get(), nullptr, NoPassphrase, nullptr)) {
    certificates.emplace_back(next);
  }
  const std::vector<absl::string_view> around = absl::StrSplit(pem, "-----BEGIN CERTIFICATE");
  if (certificates.empty() || certificates.size() != around.size() - 1) {
    return InvalidArgument("%s is cut short, or is not a certificate in PEM form", name);
  }
  return certificates;
}

absl::StatusOr<PrivateKey> ParsePrivateKey(const std::string& pem, const char* name) {
  const absl::Cleanup forget_errors = ERR_clear_error;
  PrivateKey key(PEM_read_bio_PrivateKey(ReaderOf(pem).get(), nullptr, NoPassphrase, nullptr));
  if (key != nullptr) return key;
  return InvalidArgument("%s is cut short, has a passphrase, or is not a private key in PEM form",
                         name);
}

absl::Time ValidFrom(const X509& certificate) { return ToTime(X509_get0_notBefore(&certificate)); }

absl::Time ValidUntil(const X509& certificate) { return ToTime(X509_get0_notAfter(&certificate)); }

absl::Status CheckDates(const X509& certificate, const char* name) {
  if (absl::Now() >= ValidUntil(certificate)) {
    return FailedPrecondition("%s expired at %s", name, FormatDate(ValidUntil(certificate)));
  }
  if (absl::Now() < ValidFrom(certificate)) {
    return FailedPrecondition("%s is not valid until %s, so this node's clock may be wrong", name,
                              FormatDate(ValidFrom(certificate)));
  }
  return absl::OkStatus();
}

std::string FormatDate(absl::Time time) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%SZ", time, absl::UTCTimeZone());
}

}  // namespace rdmad
