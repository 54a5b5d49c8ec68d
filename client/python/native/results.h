#pragma once

#include "client/python/native/bridge.h"

namespace rdmad::python {

// Defines the records that the client returns. The package copies them into its own types.
void BindResults(nb::module_& module);

}  // namespace rdmad::python
