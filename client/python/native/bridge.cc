#include "client/python/native/bridge.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <exception>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "client/process/interruption.h"
#include "common/text.h"

namespace rdmad::python {
namespace {

// The flags of the Stops that this thread has entered. The pointers are weak, because a
// KeyboardInterrupt can make Python skip a Stop's `__exit__`.
thread_local std::vector<std::weak_ptr<std::atomic<bool>>> entered_stops;

bool AnyStopIsSet() {
  return std::ranges::any_of(entered_stops, [](const auto& entered) {
    const auto flag = entered.lock();
    return flag != nullptr && *flag;
  });
}

// During its shutdown, Python ends a thread that asks for the GIL by unwinding it. That would abort
// the process at the next noexcept frame, so the thread sleeps until the process ends instead.
void TakeGil(PyThreadState* thread) {
  absl::Cleanup if_unwound = [] {
    while (true) pause();
  };
  PyEval_RestoreThread(thread);
  std::move(if_unwound).Cancel();
}

void WithoutGil(absl::FunctionRef<void(PyThreadState*)> work) {
  PyThreadState* const thread = PyEval_SaveThread();
  try {
    work(thread);
  } catch (const std::exception&) {
    TakeGil(thread);
    throw;
  }
  TakeGil(thread);
}

// Python runs handlers only in its main thread.
bool SignalHandlerRaises(PyThreadState* thread) {
  if (syscall(SYS_gettid) != getpid()) return false;  // glibc 2.28 has no gettid().
  TakeGil(thread);
  const bool raised = PyErr_CheckSignals() != 0;
  PyEval_SaveThread();
  return raised;
}

// Issues a Python warning. Returns true if that raised, as it does under an "error" filter.
bool WarningRaises(PyThreadState* thread, absl::string_view message) {
  TakeGil(thread);
  try {
    nb::module_::import_("rdmad._report").attr("warn_of_next_run")(Printable(message).c_str());
  } catch (nb::python_error& error) {
    error.restore();
  }
  const bool raised = PyErr_Occurred() != nullptr;
  PyEval_SaveThread();
  return raised;
}

}  // namespace

void Must(const absl::Status& status) {
  if (status.ok()) return;
  const nb::object type = nb::module_::import_("rdmad._errors")
                              .attr("error_for")(absl::StatusCodeToString(status.code()).c_str());
  PyErr_SetString(type.ptr(), Printable(status.message()).c_str());
  throw nb::python_error();
}

std::string ToUtf8(nb::handle text) {
  Py_ssize_t size = 0;
  if (const char* bytes = PyUnicode_AsUTF8AndSize(text.ptr(), &size)) {
    return {bytes, static_cast<size_t>(size)};
  }
  PyErr_Clear();
  const auto bytes =
      nb::steal<nb::bytes>(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogatepass"));
  if (!bytes.is_valid()) throw nb::python_error();
  return {bytes.c_str(), bytes.size()};
}

void Stop::Enter() const { entered_stops.push_back(set_); }

void Stop::Exit() const {
  std::erase_if(entered_stops, [this](const auto& entered) {
    return entered.expired() || entered.lock() == set_;
  });
}

void RunUnlocked(absl::FunctionRef<void()> work) {
  bool raised = false;
  WithoutGil([&](PyThreadState* thread) {
    const auto should_stop = [&] {
      raised = raised || SignalHandlerRaises(thread);
      return raised || AnyStopIsSet();
    };
    const auto warn = [&](absl::string_view message) {
      raised = raised || WarningRaises(thread, message);
    };
    const process::InterruptionScope scope(should_stop, warn);
    work();
  });
  if (raised) throw nb::python_error();
}

void RunUnlockedToTheEnd(absl::FunctionRef<void()> work) {
  WithoutGil([work](PyThreadState*) {
    const auto never = [] { return false; };
    const auto ignore = [](absl::string_view) {};
    // Masks any outer scope, which exists if a signal handler runs this during another call.
    const process::InterruptionScope scope(never, ignore);
    work();
  });
}

}  // namespace rdmad::python
