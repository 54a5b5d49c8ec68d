#include "common/version.h"

namespace rdmad {

const char* ReleaseVersion() { return RDMAD_VERSION; }

}  // namespace rdmad
