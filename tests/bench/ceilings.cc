// What this machine can do with nothing in the way, on warm, full-size buffers and every core.
//
//   ceilings_bench BYTES
//
// Prints JSON with the median seconds of one memcpy, one checksum pass, one loopback transfer by
// sendfile with whichever number of streams is fastest, and one whole sync by a bare loop.

#include <fcntl.h>
#include <sys/sendfile.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <iostream>
#include <map>
#include <nlohmann/json.hpp>
#include <span>
#include <thread>
#include <vector>

#include "absl/strings/numbers.h"
#include "common/check.h"
#include "common/clock.h"
#include "kernels/checksum.h"
#include "kernels/hashed_write.h"
#include "kernels/stream_rows.h"
#include "kernels/xxh3.h"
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

// Gives each of `count` threads an equal range of the bytes, which starts on a page.
void Split(size_t count, uint64_t bytes, absl::FunctionRef<void(size_t, uint64_t, uint64_t)> work) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  const auto start = [&](size_t i) {
    return std::min(bytes, RoundUp(bytes * i / count, kPageBytes));
  };
  for (size_t i = 0; i < count; ++i) threads.emplace_back(work, i, start(i), start(i + 1));
}

// One TCP connection over loopback, with blocking ends.
class Stream {
 public:
  Stream() {
    const UniqueFd listener = tcp::Listen({"127.0.0.1", 0}).value();
    const HostPort address = tcp::LocalAddress(listener.get()).value().ToHostPort();
    sender_ = tcp::Connect(address, absl::Seconds(5)).value();
    fcntl(sender_.get(), F_SETFL, 0);
    receiver_ = UniqueFd(accept(listener.get(), nullptr, nullptr));
  }

  std::jthread StartSending(const Segment& source, uint64_t begin, uint64_t end) const {
    return std::jthread([this, &source, begin, end] {
      for (auto offset = static_cast<off_t>(begin); std::cmp_less(offset, end);) {
        RDMAD_CHECK(sendfile(sender_.get(), source.fd(), &offset, end - offset) > 0);
      }
    });
  }

  void Receive(std::byte* target, uint64_t size_bytes) const {
    for (uint64_t done = 0; done < size_bytes;) {
      const ssize_t received = recv(receiver_.get(), target + done, size_bytes - done, MSG_WAITALL);
      RDMAD_CHECK(received > 0);
      done += received;
    }
  }

 private:
  UniqueFd sender_;
  UniqueFd receiver_;
};

double TimeSendfile(size_t count, const Segment& source, const Segment& target) {
  const std::vector<Stream> streams(count);
  return MedianSeconds([&] {
    Split(count, source.size_bytes(), [&](size_t i, uint64_t begin, uint64_t end) {
      const std::jthread sender = streams[i].StartSending(source, begin, end);
      streams[i].Receive(target.data() + begin, end - begin);
    });
  });
}

// A sync over TCP with only the passes that the promises need: no control, and no resharding.
class BareSync {
 public:
  // Where bytes land before they are hashed.
  enum class Landing : uint8_t { kInPlace, kInCache };

  BareSync(size_t ranks, const Segment& snapshot, const Segment& staging)
      : streams_(ranks),
        snapshot_(snapshot),
        staging_(staging),
        tensors_((2 * RoundUp(snapshot.size_bytes(), kPageBytes)) + kPageBytes, std::byte{2}) {
    const uint64_t size_bytes = snapshot.size_bytes();
    const uint64_t to_page = -reinterpret_cast<uintptr_t>(tensors_.data()) % kPageBytes;
    trainer_ = std::span(tensors_).subspan(to_page, size_bytes);
    server_ = std::span(tensors_).subspan(to_page + RoundUp(size_bytes, kPageBytes), size_bytes);
  }

  double Time(Landing landing) {
    const uint64_t step_bytes = FindFastestSnapshotStep();
    std::ranges::fill(server_, std::byte{0});
    std::memset(staging_.data(), 0, staging_.size_bytes());
    const double seconds = MedianSeconds([&] {
      Split(streams_.size(), trainer_.size(), [&](size_t i, uint64_t begin, uint64_t end) {
        Snapshot(step_bytes, begin, end);
        Transfer(streams_[i], landing, begin, end);
        Copy(staging_.data() + begin, server_.data() + begin, end - begin);
        FinishStreaming();
      });
    });
    RDMAD_CHECK(std::memcmp(server_.data(), trainer_.data(), trainer_.size()) == 0);
    return seconds;
  }

 private:
  static constexpr uint64_t kReceiveStepBytes = 256 * kKiB;

  static void Copy(const std::byte* source, std::byte* target, uint64_t size_bytes) {
    StreamRows({.source = source, .target = target, .size_bytes = size_bytes, .count = 1});
  }

  // Short steps hash from the nearest cache while the stores drain. Long ones make fewer calls.
  uint64_t FindFastestSnapshotStep() const {
    std::map<double, uint64_t> by_seconds;
    for (const uint64_t step_bytes : {kFused, 4 * kKiB, 16 * kKiB, 64 * kKiB}) {
      const double seconds = MedianSeconds([&] {
        Split(streams_.size(), trainer_.size(),
              [&](size_t, uint64_t begin, uint64_t end) { Snapshot(step_bytes, begin, end); });
      });
      by_seconds[seconds] = step_bytes;
    }
    return by_seconds.begin()->second;
  }

  void Snapshot(uint64_t step_bytes, uint64_t begin, uint64_t end) const {
    if (step_bytes == kFused) {
      const std::span target(snapshot_.data() + begin, end - begin);
      ThreadPool this_thread("", 0);
      CopyAndChecksum({{&trainer_[begin], target.data(), target.size()}}, {target}, this_thread);
      return;
    }
    for (uint64_t at = begin; at < end; at += step_bytes) {
      const uint64_t size_bytes = std::min(step_bytes, end - at);
      Copy(&trainer_[at], snapshot_.data() + at, size_bytes);
      hash_(&trainer_[at], size_bytes, 0);
    }
    FinishStreaming();
  }

  void Transfer(const Stream& stream, Landing landing, uint64_t begin, uint64_t end) const {
    const std::jthread sender = stream.StartSending(snapshot_, begin, end);
    std::vector<std::byte> cached(kReceiveStepBytes);
    for (uint64_t at = begin; at < end; at += kReceiveStepBytes) {
      const uint64_t size_bytes = std::min(kReceiveStepBytes, end - at);
      std::byte* place = staging_.data() + at;
      std::byte* landed = landing == Landing::kInPlace ? place : cached.data();
      stream.Receive(landed, size_bytes);
      hash_(landed, size_bytes, 0);
      if (landed != place) Copy(landed, place, size_bytes);
    }
  }

  // As a step: the product's own kernel, which hashes each line on its way through the registers.
  static constexpr uint64_t kFused = 0;

  const decltype(Xxh3Build::hash) hash_ = FastestXxh3().hash;
  const std::vector<Stream> streams_;
  const Segment& snapshot_;
  const Segment& staging_;
  std::vector<std::byte> tensors_;  // The next two, each at the start of a page.
  std::span<const std::byte> trainer_;
  std::span<std::byte> server_;
};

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
  BareSync sync(cores, *source, *target);
  result["sync"] =
      std::min(sync.Time(BareSync::Landing::kInPlace), sync.Time(BareSync::Landing::kInCache));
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
