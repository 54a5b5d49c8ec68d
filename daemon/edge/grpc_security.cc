#include "daemon/edge/grpc_security.h"

#include <grpc/grpc_security.h>
#include <grpcpp/create_channel.h>

#include <algorithm>
#include <array>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "common/mutex.h"

namespace rdmad::edge {
namespace {

// A server does not say why it refuses a caller, and which of these errors the caller sees is a
// race.
constexpr auto kHangUps = std::to_array<absl::string_view>(
    {"Socket closed", "reset by peer", "Broken pipe", "Handshake read failed",
     "Handshake write failed", "Ssl handshake failed", "Unwrap failed"});

// gRPC's C++ API either fixes the certificates for good, or loads whatever the files hold,
// unchecked. Its C API asks before each handshake.
class ReloadingCredentials final : public grpc::ServerCredentials {
 public:
#ifdef RDMAD_GRPC_CREDENTIALS_WRAP_C  // This class makes its own, when a port is added.
  explicit ReloadingCredentials(const TlsFolder& tls) : ServerCredentials(nullptr), tls_(tls) {}
#else
  explicit ReloadingCredentials(const TlsFolder& tls) : tls_(tls) {}
#endif

  void SetAuthMetadataProcessor(
      const std::shared_ptr<grpc::AuthMetadataProcessor>& /*processor*/) override {}

 private:
  int AddPortToServer(const std::string& address, grpc_server* server) override {
    grpc_server_credentials* credentials = grpc_ssl_server_credentials_create_with_options(
        grpc_ssl_server_credentials_create_options_using_config_fetcher(
            GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY, Fetch, this));
    const int port = grpc_server_add_http2_port(server, address.c_str(), credentials);
    grpc_server_credentials_release(credentials);
    return port;
  }

  static grpc_ssl_certificate_config_reload_status Fetch(
      void* data, grpc_ssl_server_certificate_config** config) {
    auto& self = *static_cast<ReloadingCredentials*>(data);
    const MutexLock lock(self.mutex_);
    const std::shared_ptr<const TlsFiles> files = self.tls_.files();
    if (std::exchange(self.given_, files) == files) {
      return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
    }
    const grpc_ssl_pem_key_cert_pair pair = {files->key.c_str(), files->certificate.c_str()};
    *config = grpc_ssl_server_certificate_config_create(files->ca.c_str(), &pair, 1);
    return GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW;
  }

  const TlsFolder& tls_;
  Mutex mutex_;
  std::shared_ptr<const TlsFiles> given_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<grpc::ServerCredentials> ListenerCredentials(const TlsFolder* tls) {
  if (tls == nullptr) return grpc::InsecureServerCredentials();
  return std::make_shared<ReloadingCredentials>(*tls);
}

std::shared_ptr<grpc::Channel> OpenChannel(const HostPort& server, const TlsFolder* tls,
                                           const std::string& dns_name, int max_message_bytes) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(max_message_bytes);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  std::shared_ptr<grpc::ChannelCredentials> credentials = grpc::InsecureChannelCredentials();
  if (tls != nullptr) {
    const std::shared_ptr<const TlsFiles> files = tls->files();
    credentials = grpc::SslCredentials({files->ca, files->key, files->certificate});
    if (!dns_name.empty()) arguments.SetSslTargetNameOverride(dns_name);
  }
  return grpc::CreateCustomChannel("dns:///" + server.ToString(), credentials, arguments);
}

bool IsHangUp(const std::string& grpc_text) {
  const auto says = [&](absl::string_view text) { return absl::StrContains(grpc_text, text); };
  return says("failed to connect") && std::ranges::any_of(kHangUps, says);
}

std::string ExplainConnectionError(const std::string& grpc_text, const TlsFolder* tls,
                                   absl::string_view flag) {
  const auto says = [&](absl::string_view text) { return absl::StrContains(grpc_text, text); };
  if (says("wrong version number")) {
    return absl::StrFormat("it does not speak TLS; turn that on there, or leave out %s here", flag);
  }
  if (says("certificate verify failed")) {
    return absl::StrFormat(
        "its certificate has expired, or is from a CA that ca.crt does not have; check it, and "
        "this node's %s",
        flag);
  }
  if (says("is not in peer certificate")) {
    return "its certificate is for another name; check the address, and the names that it lists";
  }
  // In TLS 1.3, a server may refuse a certificate after its client thinks that it has connected.
  const bool hung_up = IsHangUp(grpc_text) || (tls != nullptr && says("Endpoint read failed"));
  if (hung_up && tls == nullptr) {
    return absl::StrFormat("it hung up; if it uses TLS, give this node %s", flag);
  }
  if (hung_up) {
    if (const absl::Status own = tls->CheckExpiry(); !own.ok()) return std::string(own.message());
    return absl::StrFormat(
        "it hung up; check that it uses TLS, and trusts the CA of tls.crt in this node's %s", flag);
  }
  // gRPC's text ends with the part that says what happened, such as "Connection refused".
  const size_t last_clause = grpc_text.rfind(": ");
  return last_clause == std::string::npos ? grpc_text : grpc_text.substr(last_clause + 2);
}

}  // namespace rdmad::edge
