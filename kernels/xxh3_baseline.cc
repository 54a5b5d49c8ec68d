#include "kernels/xxh3_build.h"

namespace rdmad {

const Xxh3Build kXxh3Baseline = {Hash, Advance};

}  // namespace rdmad
