#pragma once

namespace rdmad {

// The daemon adds this gRPC trailer to its own errors. An error without the trailer came from the
// connection, not from the daemon.
inline constexpr const char* kAnsweredTrailer = "rdmad-answered";

// A client sends a value of its own in this header, so that the daemon can limit each client's
// calls separately.
inline constexpr const char* kCallerHeader = "rdmad-caller";

}  // namespace rdmad
