#pragma once

namespace rdmad {

// The release that this program was built from, such as "0.1.0".
const char* ReleaseVersion();

}  // namespace rdmad
