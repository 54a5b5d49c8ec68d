#include "kernels/xxh3_build.h"

namespace rdmad {

const Xxh3Build kXxh3Avx512 = {Hash, Advance};

}  // namespace rdmad
