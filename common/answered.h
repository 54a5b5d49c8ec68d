#pragma once

namespace rdmad {

// The daemon adds this gRPC trailer to its own errors. An error without it is the connection's.
inline constexpr const char* kAnsweredTrailer = "rdmad-answered";

}  // namespace rdmad
