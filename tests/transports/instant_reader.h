#pragma once

#include <semaphore.h>

#include <cstdint>
#include <memory>

#include "transports/transport.h"

namespace rdmad::test {

// Reads through the real verbs transport, from its Channel down to the calls of libibverbs, which
// tests/doubles/instant_verbs.h answers. As in the daemon, the caller's thread starts the reads and
// the port's thread posts and reaps them. Any failure is fatal.
class InstantReader {
 public:
  struct Shape {
    uint64_t read_bytes = 0;
    int reads_in_flight = 1;
    int lanes = 1;
  };

  struct Cost {
    uint64_t requests = 0;  // These two as the device saw them.
    uint64_t bytes = 0;
    uint64_t allocations = 0;  // On all threads.
  };

  // Leaves every queue as long as this shape can make it.
  explicit InstantReader(Shape shape);
  ~InstantReader();

  // Returns when all have finished.
  Cost Read(uint64_t count);

 private:
  void StretchQueues();
  void StartRead();
  void AwaitReads(int count);

  const Shape shape_;
  sem_t finished_ = {};
  std::shared_ptr<Port> port_;
  Accepted accepted_;
  Grant grant_;
  Slice target_;
  std::unique_ptr<Channel> channel_;
};

}  // namespace rdmad::test
