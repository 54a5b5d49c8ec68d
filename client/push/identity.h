#pragma once

#include "rdmad/client.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::push {

// Fills in the fields that tell this process's job from others: its user and launcher (CURRENT).
absl::Status IdentifyJob(const PushOptions& options, v1::Trainer& trainer);

}  // namespace rdmad::push
