#pragma once

#include "client/python/native/bridge.h"

namespace rdmad::python {

// Defines Watch and Hold, which _core.pyi describes.
void BindWatch(nb::module_& module);

}  // namespace rdmad::python
