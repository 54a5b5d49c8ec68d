#include "kernels/xxh3_build.h"

namespace rdmad {

const Xxh3Build kXxh3Avx2 = {Hash, Advance};

}  // namespace rdmad
