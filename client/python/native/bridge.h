#pragma once

// Crossing between Python and the C++ client: errors, text, the GIL and interruption.

#include <nanobind/nanobind.h>

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "client/process/fork_safety.h"

namespace rdmad::python {

namespace nb = nanobind;

// Unless `status` is OK, throws the matching rdmad.Error.
void Must(const absl::Status& status);

template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

// Encodes a str. Lone surrogates become invalid UTF-8, which the client refuses with a clear error.
std::string ToUtf8(nb::handle text);

// A cancellation flag. Once set, it ends the waits of every thread that has entered it.
class Stop {
 public:
  void Set() { *set_ = true; }
  void Enter() const;
  void Exit() const;

 private:
  const std::shared_ptr<std::atomic<bool>> set_ = std::make_shared<std::atomic<bool>>();
};

// Releases the GIL for `work`, which must not touch Python. A Stop ends the waits inside `work`. So
// does a signal handler that raises, or a warning turned into an error, and that exception is then
// thrown.
void RunUnlocked(absl::FunctionRef<void()> work);

// Like RunUnlocked, for work that must not be interrupted.
void RunUnlockedToTheEnd(absl::FunctionRef<void()> work);

// Runs `call` under RunUnlocked, and returns the value of its Status or StatusOr, or throws.
template <typename Call>
auto CallUnlocked(Call call) {
  std::optional<std::invoke_result_t<Call>> result;
  RunUnlocked([&] { result = call(); });
  return Must(*std::move(result));
}

// Python's ownership of a C++ object whose destructor talks to the daemon. The destructor runs
// without the GIL, and only in the process that created the object.
template <typename T>
class Held {
 public:
  explicit Held(T value) : value_(process::MakeSharedForThisProcess<T>(std::move(value))) {}
  Held(Held&&) noexcept = default;
  Held& operator=(Held&&) = delete;
  ~Held() {
    if (value_ != nullptr) RunUnlockedToTheEnd([this] { value_.reset(); });
  }

  T& operator*() const { return *value_; }
  T* operator->() const { return value_.get(); }

 private:
  std::shared_ptr<T> value_;
};

}  // namespace rdmad::python
