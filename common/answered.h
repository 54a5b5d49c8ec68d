#pragma once

namespace rdmad {

// The daemon adds this gRPC trailer to its own errors. An error without it is the connection's.
inline constexpr const char* kAnsweredTrailer = "rdmad-answered";

// A client adds this header, with a value of its own, so that its calls are counted apart from
// others'.
inline constexpr const char* kCallerHeader = "rdmad-caller";

}  // namespace rdmad
