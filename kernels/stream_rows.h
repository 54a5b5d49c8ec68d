#pragma once

#include "kernels/rows.h"

namespace rdmad {

// Copies with the widest non-temporal stores that this CPU has. They do not read the target's
// old bytes first, which saves a third of the memory traffic.
void StreamRows(const Rows& rows);

// Orders this thread's non-temporal stores before whatever it does next.
void FinishStreaming();

}  // namespace rdmad
