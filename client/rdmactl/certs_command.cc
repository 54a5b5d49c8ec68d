#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "client/rdmactl/commands.h"
#include "common/pem.h"
#include "common/random.h"
#include "common/status.h"
#include "common/text.h"
#include "common/unique_fd.h"

namespace rdmad::ctl {
namespace {

using Path = std::filesystem::path;
using Extensions = std::vector<std::pair<int, std::string>>;

constexpr const char* kCaKeyFile = "ca.key";
constexpr absl::Duration kDay = absl::Hours(24);
constexpr absl::Duration kClockSlack = kDay;  // For nodes whose clocks are behind this one's.

struct Identity {
  PrivateKey key;
  Certificate certificate;
};

struct File {
  const char* name;
  std::string text;
  mode_t mode;
};

absl::Status OpenSslError() {
  const char* reason = ERR_reason_error_string(ERR_get_error());
  return Internal("OpenSSL failed: %s", reason == nullptr ? "it gave no reason" : reason);
}

// Makes a key and its certificate. With a null `issuer`, the certificate is self-signed.
absl::StatusOr<Identity> Issue(const std::string& name, absl::Time until,
                               const Extensions& extensions, const Identity* issuer) {
  Identity made = {PrivateKey(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256")),
                   Certificate(X509_new())};
  X509* certificate = made.certificate.get();
  if (made.key == nullptr || certificate == nullptr) return OpenSslError();
  const Identity& signer = issuer != nullptr ? *issuer : made;
  const bool filled =
      X509_set_version(certificate, X509_VERSION_3) == 1 &&
      ASN1_INTEGER_set_uint64(X509_get_serialNumber(certificate), SecureRandom() | 1) == 1 &&
      ASN1_TIME_set(X509_getm_notBefore(certificate), absl::ToTimeT(absl::Now() - kClockSlack)) &&
      ASN1_TIME_set(X509_getm_notAfter(certificate), absl::ToTimeT(until)) &&
      X509_NAME_add_entry_by_txt(X509_get_subject_name(certificate), "CN", MBSTRING_ASC,
                                 reinterpret_cast<const unsigned char*>(name.c_str()), -1, -1,
                                 0) == 1 &&
      X509_set_issuer_name(certificate, X509_get_subject_name(signer.certificate.get())) == 1 &&
      X509_set_pubkey(certificate, made.key.get()) == 1;
  if (!filled) return OpenSslError();

  X509V3_CTX context = {};
  X509V3_set_ctx(&context, signer.certificate.get(), certificate, nullptr, nullptr, 0);
  for (const auto& [id, value] : extensions) {
    const Owned<X509_EXTENSION, X509_EXTENSION_free> extension(
        X509V3_EXT_conf_nid(nullptr, &context, id, value.c_str()));
    if (extension == nullptr || X509_add_ext(certificate, extension.get(), -1) != 1) {
      return OpenSslError();
    }
  }
  if (X509_sign(certificate, signer.key.get(), EVP_sha256()) <= 0) return OpenSslError();
  return made;
}

absl::StatusOr<Identity> IssueCa() {
  // Each CA has a unique name, so that one ca.crt can hold two while a cluster changes over.
  return Issue(absl::StrFormat("rdmad CA %016x", SecureRandom()),
               absl::Now() + kMaxCertificateDays * kDay,
               {{NID_basic_constraints, "critical,CA:TRUE,pathlen:0"},
                {NID_key_usage, "critical,keyCertSign"},
                {NID_subject_key_identifier, "hash"}},
               nullptr);
}

absl::StatusOr<Identity> IssueForNodes(const Identity& ca, int days) {
  return Issue(kDaemonDnsName, std::min(absl::Now() + days * kDay, ValidUntil(*ca.certificate)),
               {{NID_basic_constraints, "critical,CA:FALSE"},
                {NID_key_usage, "critical,digitalSignature"},
                {NID_ext_key_usage, "serverAuth,clientAuth"},
                {NID_subject_alt_name, absl::StrCat("DNS:", kDaemonDnsName)},
                {NID_authority_key_identifier, "keyid,issuer"}},
               &ca);
}

absl::StatusOr<Identity> LoadCa(const Path& folder) {
  RDMAD_ASSIGN_OR_RETURN(const std::string key_text, ReadPemFile(folder, kCaKeyFile));
  RDMAD_ASSIGN_OR_RETURN(const std::string bundle_text, ReadPemFile(folder, kCaFile));
  RDMAD_ASSIGN_OR_RETURN(PrivateKey key, ParsePrivateKey(key_text, kCaKeyFile));
  RDMAD_ASSIGN_OR_RETURN(auto bundle, ParseCertificates(bundle_text, kCaFile));
  for (Certificate& certificate : bundle) {
    if (X509_check_private_key(certificate.get(), key.get()) != 1) continue;
    RDMAD_RETURN_IF_ERROR(CheckDates(*certificate, kCaFile));
    return Identity{std::move(key), std::move(certificate)};
  }
  return FailedPrecondition("%s is not the key of %s", kCaKeyFile, kCaFile);
}

absl::StatusOr<std::string> ToText(absl::FunctionRef<int(BIO*)> write) {
  const Owned<BIO, BIO_free> memory(BIO_new(BIO_s_mem()));
  if (memory == nullptr || write(memory.get()) != 1) return OpenSslError();
  char* data = nullptr;
  const auto size = static_cast<size_t>(BIO_get_mem_data(memory.get(), &data));
  return std::string(data, size);
}

absl::Status AddFiles(const Identity& identity, const char* key_name, const char* certificate_name,
                      std::vector<File>& files) {
  RDMAD_ASSIGN_OR_RETURN(std::string key, ToText([&](BIO* out) {
                           return PEM_write_bio_PrivateKey(out, identity.key.get(), nullptr,
                                                           nullptr, 0, nullptr, nullptr);
                         }));
  RDMAD_ASSIGN_OR_RETURN(std::string certificate, ToText([&](BIO* out) {
                           return PEM_write_bio_X509(out, identity.certificate.get());
                         }));
  files.push_back({key_name, std::move(key), 0600});
  files.push_back({certificate_name, std::move(certificate), 0644});
  return absl::OkStatus();
}

// Copies the owner and mode of the file that is being replaced, so that the daemon's user can still
// read a key that root has renewed. A new file gets the mode `otherwise`.
bool CopyAccess(const Path& original, int fd, mode_t otherwise) {
  struct stat old = {};
  if (stat(original.c_str(), &old) != 0) return fchmod(fd, otherwise) == 0;
  const bool same_owner = fchown(fd, old.st_uid, old.st_gid) == 0;
  return fchmod(fd, same_owner ? old.st_mode & ACCESSPERMS : otherwise) == 0;
}

// Writes drafts, and names them only once all are written. Fails on an existing file unless
// `replace`.
absl::Status WriteAll(const Path& folder, const std::vector<File>& files, bool replace) {
  std::vector<std::string> drafts;
  const absl::Cleanup remove_drafts = [&drafts] {
    for (const std::string& draft : drafts) unlink(draft.c_str());
  };
  for (const File& file : files) {
    const std::string what = "cannot write " + Quote((folder / file.name).string());
    std::string draft = folder / ".draft-XXXXXX";
    const UniqueFd fd(mkostemp(draft.data(), O_CLOEXEC));
    if (!fd.valid()) return ErrnoError(errno, what);
    drafts.push_back(draft);
    for (absl::string_view rest = file.text; !rest.empty();) {
      const ssize_t written = write(fd.get(), rest.data(), rest.size());
      if (written < 0) return ErrnoError(errno, what);
      rest.remove_prefix(written);
    }
    if (!CopyAccess(folder / file.name, fd.get(), file.mode) || fsync(fd.get()) != 0) {
      return ErrnoError(errno, what);
    }
  }
  for (size_t i = 0; i < files.size(); ++i) {
    const Path path = folder / files[i].name;
    const std::string what = "cannot write " + Quote(path.string());
    if ((replace ? rename : link)(drafts[i].c_str(), path.c_str()) != 0) {
      return ErrnoError(errno, what);
    }
  }
  return absl::OkStatus();
}

absl::Status PrepareFolder(const Path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) return ErrnoError(error.value(), "cannot make the folder " + Quote(folder.string()));
  for (const char* name : {kCaFile, kCaKeyFile, kCertificateFile, kKeyFile}) {
    if (!exists(symlink_status(folder / name, error))) continue;
    return AlreadyExists(
        "%s exists already; add --renew for a new certificate from the same CA, or name another "
        "folder",
        Quote((folder / name).string()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Output> MakeCertificates(const Arguments& arguments) {
  const Path folder = arguments.path;
  std::vector<File> files;
  Identity ca;
  if (arguments.renew) {
    absl::StatusOr<Identity> loaded = LoadCa(folder);
    RDMAD_RETURN_IF_ERROR(
        WithAdvice(WithContext(loaded.status(), "cannot renew in " + Quote(arguments.path)),
                   "Name the folder that has the CA, or make a new CA without --renew"));
    ca = *std::move(loaded);
  } else {
    RDMAD_RETURN_IF_ERROR(PrepareFolder(folder));
    RDMAD_ASSIGN_OR_RETURN(ca, IssueCa());
    RDMAD_RETURN_IF_ERROR(AddFiles(ca, kCaKeyFile, kCaFile, files));
  }
  RDMAD_ASSIGN_OR_RETURN(const Identity node, IssueForNodes(ca, arguments.days));
  RDMAD_RETURN_IF_ERROR(AddFiles(node, kKeyFile, kCertificateFile, files));
  RDMAD_RETURN_IF_ERROR(WriteAll(folder, files, arguments.renew));

  std::vector<std::string> names;
  names.reserve(files.size());
  for (const File& file : files) names.emplace_back(file.name);
  const std::string expires = FormatDate(ValidUntil(*node.certificate));
  return Output{
      {{"folder", arguments.path}, {"files", names}, {"expires", expires}},
      absl::StrFormat("Wrote %s in %s. The certificate expires at %s.\nGive every node %s, %s and "
                      "%s, in the folder that its --tls-dir names.\nKeep %s to yourself: only "
                      "--renew needs it.\n",
                      absl::StrJoin(names, ", "), Quote(arguments.path), expires, kCaFile,
                      kCertificateFile, kKeyFile, kCaKeyFile)};
}

}  // namespace rdmad::ctl
