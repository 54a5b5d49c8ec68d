#pragma once

#include <dlfcn.h>

#include <string>

#include "common/status.h"

namespace rdmad {

// A vendor's library, loaded at run time so that programs also start where it is missing. It is
// never closed: providers keep global state that does not survive an unload.
class DynamicLibrary {
 public:
  explicit DynamicLibrary(const char* file_name)
      : name_(file_name), handle_(dlopen(file_name, RTLD_NOW | RTLD_LOCAL)) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the text for each thread.
    if (handle_ == nullptr) status_ = Unavailable("%s did not load (%s)", name_, dlerror());
  }

  // Looks up a versioned symbol. A library may export several versions of a function, with
  // different struct layouts, so `version` must match the header that we compile against.
  template <typename Function>
  void Bind(Function*& function, const char* name, const char* version) {
    if (!status_.ok()) return;
    function = reinterpret_cast<Function*>(dlvsym(handle_, name, version));
    if (function == nullptr) status_ = Unavailable("%s is too old for %s@%s", name_, name, version);
  }

  // Looks up an unversioned symbol, for a library that puts the version in the function's name.
  template <typename Function>
  void Bind(Function*& function, const char* name) {
    if (!status_.ok()) return;
    function = reinterpret_cast<Function*>(dlsym(handle_, name));
    if (function == nullptr) status_ = Unavailable("%s is too old for %s", name_, name);
  }

  // The first failure so far.
  const absl::Status& status() const { return status_; }

 private:
  const std::string name_;
  void* const handle_;
  absl::Status status_;
};

}  // namespace rdmad
