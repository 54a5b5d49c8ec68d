#pragma once

#include <optional>

#include "tests/support/moe_model.h"

namespace rdmad::test {

// A model, and how its trainer and its inference ranks hold it.
struct MoeJob {
  enum class Scheme : uint8_t {
    kExpertParallel,  // From pipeline stages of expert-parallel ranks to expert parallelism.
    kFsdpToTp,
  };

  // The two layouts at full size: 256 trainer ranks, and 128 for inference.
  static MoeJob ExpertParallel(MoeModel::Size size) {
    return {.model = MoeModel(size), .scheme = Scheme::kExpertParallel, .ranks_of_replica = 128};
  }
  static MoeJob FsdpToTp(MoeModel::Size size) {
    return {.model = MoeModel(size), .scheme = Scheme::kFsdpToTp, .ranks_of_replica = 16};
  }

  // From one node to another, with 8.2 GB on each GPU.
  static MoeJob Dense() {
    return {.model = MoeModel::Dense(),
            .scheme = Scheme::kFsdpToTp,
            .trainers = 8,
            .readers = 8,
            .ranks_of_replica = 8};
  }

  // The first again, for as many replicas as fill that many nodes.
  static MoeJob FanOut(MoeModel::Size size, int nodes, int nodes_of_replica) {
    return {.model = MoeModel(size),
            .scheme = Scheme::kExpertParallel,
            .readers = nodes * kRanksOfNode,
            .ranks_of_replica = nodes_of_replica * kRanksOfNode};
  }

  // Each returns a MoeModel::Sharding.
  auto Trainer(int rank) const {
    return [this, rank](const MoeModel::Tensor& tensor) -> std::optional<Box> {
      if (scheme == Scheme::kFsdpToTp) return MoeModel::FullySharded(tensor, rank, trainers);
      return model.Pipelined(tensor, rank, trainers, stages);
    };
  }
  auto Reader(int rank) const {
    return [this,
            share = rank % ranks_of_replica](const MoeModel::Tensor& tensor) -> std::optional<Box> {
      if (scheme == Scheme::kFsdpToTp)
        return MoeModel::TensorParallel(tensor, share, ranks_of_replica);
      return model.ExpertParallel(tensor, share, ranks_of_replica);
    };
  }

  MoeModel model;
  Scheme scheme;
  int trainers = 256;
  int stages = 16;  // Of an expert-parallel trainer.
  int readers = 128;
  int ranks_of_replica;  // How many readers hold the model once between them.
};

}  // namespace rdmad::test
