// OpenSSL's own time to encrypt some bytes and decrypt them again, on every core.
//
//   cipher_bench BYTES
//
// Prints the seconds. It uses the data port's cipher and TLS's record size, on a buffer that stays
// in the cache, as `openssl speed` does. So it leaves out all copies, and TLS's own bookkeeping.

#include <openssl/evp.h>
#include <openssl/ssl.h>

#include <array>
#include <iostream>
#include <thread>
#include <vector>

#include "absl/strings/numbers.h"
#include "common/check.h"
#include "common/clock.h"
#include "common/pem.h"
#include "common/thread_pool.h"

namespace rdmad::test {
namespace {

constexpr int kRecordBytes = SSL3_RT_MAX_PLAIN_LENGTH;

void SealAndOpen(uint64_t records) {
  using Cipher = Owned<EVP_CIPHER_CTX, EVP_CIPHER_CTX_free>;
  const Cipher seal(EVP_CIPHER_CTX_new());
  const Cipher open(EVP_CIPHER_CTX_new());
  const std::array<unsigned char, 16> key = {};
  const std::array<unsigned char, 12> nonce = {};
  std::array<unsigned char, 16> tag = {};
  std::vector<unsigned char> record(kRecordBytes);
  RDMAD_CHECK(EVP_EncryptInit(seal.get(), EVP_aes_128_gcm(), key.data(), nullptr) == 1);
  RDMAD_CHECK(EVP_DecryptInit(open.get(), EVP_aes_128_gcm(), key.data(), nullptr) == 1);
  const auto pass = [&](const Cipher& cipher, int tag_command) {
    const bool sealing = tag_command == EVP_CTRL_AEAD_GET_TAG;
    const auto move_tag = [&] {
      return EVP_CIPHER_CTX_ctrl(cipher.get(), tag_command, tag.size(), tag.data()) == 1;
    };
    int size = 0;
    return EVP_CipherInit_ex(cipher.get(), nullptr, nullptr, nullptr, nonce.data(), -1) == 1 &&
           EVP_CipherUpdate(cipher.get(), record.data(), &size, record.data(), kRecordBytes) == 1 &&
           (sealing || move_tag()) && EVP_CipherFinal_ex(cipher.get(), record.data(), &size) == 1 &&
           (!sealing || move_tag());
  };
  for (uint64_t i = 0; i < records; ++i) {
    RDMAD_CHECK(pass(seal, EVP_CTRL_AEAD_GET_TAG) && pass(open, EVP_CTRL_AEAD_SET_TAG));
  }
}

absl::Duration TimeCipher(uint64_t bytes) {
  const auto cores = static_cast<size_t>(UsableCores());
  const absl::Time start = MonotonicNow();
  std::vector<std::jthread> threads(cores);
  for (std::jthread& thread : threads)
    thread = std::jthread(SealAndOpen, bytes / kRecordBytes / cores);
  threads.clear();
  return MonotonicNow() - start;
}

}  // namespace
}  // namespace rdmad::test

int main(int argc, char** argv) {
  uint64_t bytes = 0;
  if (argc != 2 || !absl::SimpleAtoi(argv[1], &bytes)) {
    std::cerr << "usage: cipher_bench BYTES\n";
    return 2;
  }
  std::cout << absl::ToDoubleSeconds(rdmad::test::TimeCipher(bytes)) << '\n';
  return 0;
}
