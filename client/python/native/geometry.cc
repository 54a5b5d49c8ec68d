#include "client/python/native/geometry.h"

#include <nanobind/ndarray.h>

#include <bit>

namespace rdmad::python {

// DLPackExchangeAPI of dlpack.h, in major version 1, up to the function that is used here.
struct GeometryReader::ExchangeApi {
  uint32_t major;
  uint32_t minor;
  const void* previous;
  void (*allocate)();
  void (*export_managed)();
  void (*import_managed)();
  int (*describe)(void* object, nb::dlpack::dltensor* tensor);  // May be null.
};

namespace {

void Append(const int64_t* numbers, int count, Geometry& geometry) {
  for (int i = 0; numbers != nullptr && i < count; ++i) geometry.push_back(numbers[i]);
}

void Append(const nb::dlpack::dltensor& tensor, Geometry& geometry) {
  geometry.push_back(reinterpret_cast<intptr_t>(tensor.data) +
                     static_cast<int64_t>(tensor.byte_offset));
  geometry.push_back(std::bit_cast<int64_t>(tensor.device));
  geometry.push_back(std::bit_cast<int32_t>(tensor.dtype));
  Append(tensor.shape, tensor.ndim, geometry);
  Append(tensor.strides, tensor.ndim, geometry);
  geometry.push_back(tensor.ndim);
}

}  // namespace

const GeometryReader::ExchangeApi* GeometryReader::ApiOf(nb::handle type) {
  for (const Known& known : known_) {
    if (known.type.is(type)) return known.api;
  }
  constexpr const char* kName = "dlpack_exchange_api";
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  const ExchangeApi* api = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), kName) != 0) {
    api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kName));
    if (api->major != 1 || api->describe == nullptr) api = nullptr;
  }
  return known_.emplace_back(Known{nb::borrow(type), api}).api;
}

bool GeometryReader::Read(nb::handle array, Geometry& geometry) {
  geometry.clear();
  if (const ExchangeApi* api = ApiOf(array.type())) {
    nb::dlpack::dltensor tensor;
    if (api->describe(array.ptr(), &tensor) != 0) return false;
    Append(tensor, geometry);
    return true;
  }
  if (PyCapsule_CheckExact(array.ptr())) {
    // A DLManagedTensor starts with its DLTensor. The capsule still owns it.
    const void* managed = PyCapsule_GetPointer(array.ptr(), "dltensor");
    if (managed != nullptr) Append(*static_cast<const nb::dlpack::dltensor*>(managed), geometry);
    return managed != nullptr;
  }
  nb::ndarray<> view;
  if (!nb::try_cast(array, view, /*convert=*/false)) return false;
  geometry = {reinterpret_cast<intptr_t>(view.data()), std::bit_cast<int32_t>(view.dtype())};
  Append(view.shape_ptr(), static_cast<int>(view.ndim()), geometry);
  Append(view.stride_ptr(), static_cast<int>(view.ndim()), geometry);
  return true;
}

}  // namespace rdmad::python
