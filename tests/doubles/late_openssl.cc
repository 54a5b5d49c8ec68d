// Preloaded into a daemon, this uses OpenSSL after every exit handler has run, as one of gRPC's
// threads may. It prints whether that worked.

#include <openssl/crypto.h>

#include <cstdio>
#include <tuple>

namespace {

[[gnu::destructor]] void UseOpenSsl() {
  const bool works = OPENSSL_init_crypto(0, nullptr) == 1;
  std::ignore = std::fputs(works ? "OpenSSL works at exit\n" : "OpenSSL is gone at exit\n", stderr);
}

}  // namespace
