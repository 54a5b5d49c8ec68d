#pragma once

namespace rdmad::edge {

// Sends gRPC's own messages to the daemon's log, at the debug level, instead of to stderr: the
// daemon reports the failures that matter by itself. Call it once, before anything else uses gRPC.
void RedirectGrpcLog();

}  // namespace rdmad::edge
