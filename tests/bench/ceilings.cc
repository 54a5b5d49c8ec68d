// What this machine can do with nothing in the way, on warm, full-size buffers and every core.
//
//   ceilings_bench BYTES
//
// Prints JSON with the median seconds of one memcpy, one checksum pass, and one loopback transfer
// by sendfile with whichever number of streams is fastest.

#include <fcntl.h>
#include <sys/sendfile.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <iostream>
#include <nlohmann/json.hpp>
#include <thread>
#include <vector>

#include "absl/strings/numbers.h"
#include "common/check.h"
#include "common/clock.h"
#include "kernels/checksum.h"
#include "transports/segment.h"
#include "transports/tcp/socket.h"

namespace rdmad::test {
namespace {

constexpr int kWarmUps = 1;
constexpr int kRuns = 5;

double MedianSeconds(absl::FunctionRef<void()> work) {
  std::vector<double> seconds;
  for (int i = 0; i < kWarmUps + kRuns; ++i) {
    const absl::Time start = MonotonicNow();
    work();
    if (i >= kWarmUps) seconds.push_back(absl::ToDoubleSeconds(MonotonicNow() - start));
  }
  std::ranges::sort(seconds);
  return seconds[kRuns / 2];
}

// Gives each of `count` threads an equal range of the bytes.
void Split(size_t count, uint64_t bytes, absl::FunctionRef<void(size_t, uint64_t, uint64_t)> work) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (size_t i = 0; i < count; ++i)
    threads.emplace_back(work, i, bytes * i / count, bytes * (i + 1) / count);
}

double TimeSendfile(size_t streams, const Segment& source, const Segment& target) {
  const UniqueFd listener = tcp::Listen({"127.0.0.1", 0}).value();
  const HostPort address = tcp::LocalAddress(listener.get()).value().ToHostPort();
  std::vector<UniqueFd> senders;
  std::vector<UniqueFd> receivers;
  for (size_t i = 0; i < streams; ++i) {
    senders.push_back(tcp::Connect(address, absl::Seconds(5)).value());
    fcntl(senders.back().get(), F_SETFL, 0);
    receivers.emplace_back(accept(listener.get(), nullptr, nullptr));
  }
  return MedianSeconds([&] {
    Split(streams, source.size_bytes(), [&](size_t i, uint64_t begin, uint64_t end) {
      const std::jthread sender([&] {
        for (auto offset = static_cast<off_t>(begin); std::cmp_less(offset, end);) {
          RDMAD_CHECK(sendfile(senders[i].get(), source.fd(), &offset, end - offset) > 0);
        }
      });
      for (uint64_t done = begin; done < end;) {
        const ssize_t received =
            recv(receivers[i].get(), target.data() + done, end - done, MSG_WAITALL);
        RDMAD_CHECK(received > 0);
        done += received;
      }
    });
  });
}

void Run(uint64_t bytes) {
  const SegmentRef source = Segment::Create(1, bytes).value();
  const SegmentRef target = Segment::Create(2, bytes).value();
  std::memset(source->data(), 1, bytes);
  const auto cores = static_cast<size_t>(UsableCores());

  nlohmann::json result;
  result["copy"] = MedianSeconds([&] {
    Split(cores, bytes, [&](size_t, uint64_t begin, uint64_t end) {
      std::memcpy(target->data() + begin, source->data() + begin, end - begin);
    });
  });
  result["checksum"] = MedianSeconds([&] {
    Split(cores, bytes, [&](size_t, uint64_t begin, uint64_t end) {
      Checksum({source->data() + begin, end - begin});
    });
  });
  result["sendfile"] =
      std::min({TimeSendfile(1, *source, *target), TimeSendfile(2, *source, *target),
                TimeSendfile(4, *source, *target)});
  std::cout << result << '\n';
}

}  // namespace
}  // namespace rdmad::test

int main(int argc, char** argv) {
  uint64_t bytes = 0;
  if (argc != 2 || !absl::SimpleAtoi(argv[1], &bytes)) {
    std::cerr << "usage: ceilings_bench BYTES\n";
    return 2;
  }
  rdmad::test::Run(bytes);
  return 0;
}
