#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "daemon/base/model_key.h"
#include "daemon/base/session.h"
#include "daemon/plan/plan.h"

namespace rdmad::pull {

// A client that has staged a model on a GPU.
struct GpuReader {
  std::string gpu;
  std::string port;  // The first port beside the GPU.
  SessionId session = {};
  plan::PlanRef plan;
  uint64_t signature = 0;  // Of the plan's pieces.
  uint64_t sequence = 0;   // Of the version.
};

// Pieces that readers on several GPUs want cross the network only once. If the first reader to ask
// fetched them all, one NIC would do all the work. So the pieces are divided into *shares* among
// the GPUs that wanted them in the last step, and each reader copies the other shares from its
// neighbours.
struct FetchSplit {
  // The same readers give the same result on every node, so that nodes can relay each share. Takes
  // time in proportion to all the readers' pieces.
  static std::shared_ptr<const FetchSplit> Among(std::vector<GpuReader> readers);

  std::vector<GpuReader> readers;
  absl::flat_hash_map<Fingerprint, uint32_t> owners;  // For shared pieces: an index into `readers`.
};

// Remembers each model's readers on this node from one step to the next.
class GpuReaders {
 public:
  void Add(const ModelKey& model, GpuReader reader);
  void OnSessionClosed(SessionId session);
  void Forget(const ModelKey& model) { models_.erase(model); }

  // One reader for each port and plan. Empty unless the readers use several ports.
  std::vector<GpuReader> List(const ModelKey& model) const;

  // Null unless a split has been kept for exactly the current readers.
  std::shared_ptr<const FetchSplit> FindSplit(const ModelKey& model) const;
  void KeepSplit(const ModelKey& model, std::shared_ptr<const FetchSplit> split);

 private:
  struct Model {
    std::map<std::string, GpuReader> by_gpu;
    uint64_t newest_sequence = 0;
    std::shared_ptr<const FetchSplit> split;
  };

  std::map<ModelKey, Model> models_;
};

}  // namespace rdmad::pull
