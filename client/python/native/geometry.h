#pragma once

#include <cstdint>
#include <vector>

#include "client/python/native/bridge.h"

namespace rdmad::python {

// An array's address, device, element type, shape and strides, as opaque numbers for comparison.
using Geometry = std::vector<int64_t>;

// Reads geometries in the quickest way that an array's type offers. Needs the GIL.
class GeometryReader {
 public:
  // Reads an object that has DLPack's C exchange API, a DLPack capsule, or a writable NumPy array.
  // On failure, a Python exception may be set.
  bool Read(nb::handle array, Geometry& geometry);

 private:
  struct ExchangeApi;

  // Returns null if the type has no usable exchange API.
  const ExchangeApi* ApiOf(nb::handle type);

  struct Known {
    nb::object type;
    const ExchangeApi* api;
  };
  std::vector<Known> known_;
};

}  // namespace rdmad::python
