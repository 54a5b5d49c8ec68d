#pragma once

#include "rdmad/client.h"
#include "rdmad/v1/daemon.pb.h"

namespace rdmad::push {

// Adds what tells this process's job from others: its user, and its launcher (CURRENT).
absl::Status IdentifyJob(const PushOptions& options, v1::Trainer& trainer);

}  // namespace rdmad::push
