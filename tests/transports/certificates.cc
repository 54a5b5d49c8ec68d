#include "tests/transports/certificates.h"

#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <utility>

#include "absl/functional/function_ref.h"
#include "common/check.h"
#include "common/random.h"

namespace rdmad::test {
namespace {

std::string WrittenBy(absl::FunctionRef<int(BIO*)> write) {
  const Owned<BIO, BIO_free> memory(BIO_new(BIO_s_mem()));
  RDMAD_CHECK(write(memory.get()) == 1);
  std::string text(BIO_ctrl_pending(memory.get()), '\0');
  RDMAD_CHECK(BIO_read(memory.get(), text.data(), static_cast<int>(text.size())) > 0);
  return text;
}

}  // namespace

TlsFiles SelfSigned(const std::string& dns_name) {
  const PrivateKey key(EVP_PKEY_Q_keygen(nullptr, nullptr, "ED25519"));
  const Certificate certificate(X509_new());
  X509* const made = certificate.get();
  const std::string subject = std::to_string(SecureRandom());
  const Owned<X509_EXTENSION, X509_EXTENSION_free> names(
      X509V3_EXT_conf_nid(nullptr, nullptr, NID_subject_alt_name, ("DNS:" + dns_name).c_str()));
  X509_set_version(made, X509_VERSION_3);
  X509_NAME_add_entry_by_txt(X509_get_subject_name(made), "CN", MBSTRING_ASC,
                             reinterpret_cast<const unsigned char*>(subject.c_str()), -1, -1, 0);
  X509_set_issuer_name(made, X509_get_subject_name(made));
  X509_gmtime_adj(X509_getm_notBefore(made), -3600);
  X509_gmtime_adj(X509_getm_notAfter(made), 3600);
  X509_set_pubkey(made, key.get());
  X509_add_ext(made, names.get(), -1);
  RDMAD_CHECK(X509_sign(made, key.get(), nullptr) > 0);

  const std::string pem = WrittenBy([&](BIO* out) { return PEM_write_bio_X509(out, made); });
  return {.ca = pem, .certificate = pem, .key = WrittenBy([&](BIO* out) {
                                           return PEM_write_bio_PrivateKey(out, key.get(), nullptr,
                                                                           nullptr, 0, nullptr,
                                                                           nullptr);
                                         })};
}

std::shared_ptr<tcp::Tls> TlsFrom(TlsFiles files, uint64_t bytes_per_key) {
  return std::make_shared<tcp::Tls>(
      [fixed = std::make_shared<const TlsFiles>(std::move(files))] { return fixed; },
      bytes_per_key);
}

}  // namespace rdmad::test
