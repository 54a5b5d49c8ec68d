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

// Throws the rdmad.Error that stands for it, unless it is OK.
void Must(const absl::Status& status);

template <typename T>
T Must(absl::StatusOr<T> result) {
  Must(result.status());
  return *std::move(result);
}

// A str that is not valid Unicode gives bytes that are not UTF-8, which the client refuses by name.
std::string ToUtf8(nb::handle text);

// Ends the waits of every thread that has entered it, once it is set.
class Stop {
 public:
  void Set() { *set_ = true; }
  void Enter() const;
  void Exit() const;

 private:
  const std::shared_ptr<std::atomic<bool>> set_ = std::make_shared<std::atomic<bool>>();
};

// Releases the GIL for `work`, which must not touch Python. A Stop ends its waits. So does a signal
// whose handler raises, or a warning that is made an error, and that exception is then thrown.
void RunUnlocked(absl::FunctionRef<void()> work);

// The same, for work that cannot be interrupted.
void RunUnlockedToTheEnd(absl::FunctionRef<void()> work);

// Returns the value of the Status or StatusOr that `call` returns, or throws.
template <typename Call>
auto CallUnlocked(Call call) {
  std::optional<std::invoke_result_t<Call>> result;
  RunUnlocked([&] { result = call(); });
  return Must(*std::move(result));
}

// Python's hold on a C++ object whose destructor talks to the daemon. That runs without the GIL,
// and only in the process that made the object.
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
