#include "client/python/native/watch.h"

#include <nanobind/stl/unique_ptr.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "client/python/native/geometry.h"
#include "client/python/native/links.h"

namespace rdmad::python {
namespace {

// How far ahead to prefetch. The objects are scattered, so cache misses would dominate.
constexpr size_t kObjectsAhead = 16;

// Keeps a watch's subjects, and so their memory, alive.
struct Hold {
  std::vector<nb::object> subjects;
};

// Links among objects, plus the recorded answers to questions about some of those objects, called
// subjects. A question may run arbitrary code, so all links are checked and all subjects held
// before the first question is asked.
class Watch {
 public:
  Watch(nb::handle root, nb::dict stand_ins) : links_(root, std::move(stand_ins)) {}

  Links& links() { return links_; }

  enum class Kind : uint8_t { kValue, kIdentity, kGeometry, kExportedGeometry };

  void AddQuestion(Kind kind, nb::handle subject, nb::handle function) {
    links_.CheckReached(subject);
    links_.Keep(function);
    if (subjects_.empty() || subjects_.back() != subject.ptr()) subjects_.push_back(subject.ptr());
    questions_.push_back({.subject = subject.ptr(), .function = function.ptr(), .kind = kind});
  }

  void AddGeometry(nb::handle subject, nb::handle exporter) {
    AddQuestion(exporter.is_none() ? Kind::kGeometry : Kind::kExportedGeometry, subject, exporter);
  }

  bool Seal(nb::handle root, const nb::dict& stand_ins) {
    links_.Seal();
    questions_.shrink_to_fit();
    const std::unique_ptr<Hold> hold = HoldSubjects(root, stand_ins);
    is_sealed_ = hold != nullptr && std::ranges::all_of(questions_, [&](Question& question) {
                   return Learn(question);
                 });
    return is_sealed_;
  }

  std::unique_ptr<Hold> Check(nb::handle root, const nb::dict& stand_ins) {
    std::unique_ptr<Hold> hold = is_sealed_ ? HoldSubjects(root, stand_ins) : nullptr;
    if (hold == nullptr) return nullptr;
    Geometry scratch;
    for (size_t i = 0; i < questions_.size(); ++i) {
      __builtin_prefetch(questions_[std::min(i + kObjectsAhead, questions_.size() - 1)].subject);
      if (!HasSameAnswer(questions_[i], scratch)) return nullptr;
    }
    return hold;
  }

 private:
  struct Question {
    PyObject* subject;
    PyObject* function;
    PyObject* answer;  // For kValue, owned by `values_`. For kIdentity, only an address.
    uint32_t first;    // Where the geometry starts in `geometries_`.
    uint16_t count;
    Kind kind;
  };

  std::unique_ptr<Hold> HoldSubjects(nb::handle root, const nb::dict& stand_ins) {
    if (!links_.AreIntact(root, stand_ins)) return nullptr;
    auto hold = std::make_unique<Hold>();
    hold->subjects.reserve(subjects_.size());
    for (size_t i = 0; i < subjects_.size(); ++i) {
      __builtin_prefetch(subjects_[std::min(i + kObjectsAhead, subjects_.size() - 1)]);
      hold->subjects.push_back(nb::borrow(subjects_[i]));
    }
    return hold;
  }

  // Returns an invalid object if the question raised an Exception. The full look-up that follows
  // will meet that error again and report it. Anything else, such as KeyboardInterrupt, is thrown.
  static nb::object Ask(const Question& question) {
    nb::object answer =
        nb::steal(PyObject_CallFunctionObjArgs(question.function, question.subject, nullptr));
    if (!answer.is_valid()) ForgetException();
    return answer;
  }

  static void ForgetException() {
    if (PyErr_Occurred() != nullptr && PyErr_ExceptionMatches(PyExc_Exception) == 0)
      throw nb::python_error();
    PyErr_Clear();
  }

  bool Measure(const Question& question, Geometry& geometry) {
    const nb::object array =
        question.kind == Kind::kGeometry ? nb::borrow(question.subject) : Ask(question);
    if (array.is_valid() && reader_.Read(array, geometry)) return true;
    ForgetException();
    return false;
  }

  bool Learn(Question& question) {
    if (question.kind == Kind::kValue || question.kind == Kind::kIdentity) {
      const nb::object answer = Ask(question);
      question.answer = answer.ptr();
      if (question.kind == Kind::kValue) values_.push_back(answer);
      return answer.is_valid();
    }
    Geometry geometry;
    if (!Measure(question, geometry)) return false;
    question.first = static_cast<uint32_t>(geometries_.size());
    question.count = static_cast<uint16_t>(geometry.size());
    geometries_.insert(geometries_.end(), geometry.begin(), geometry.end());
    return true;
  }

  bool HasSameAnswer(const Question& question, Geometry& scratch) {
    if (question.kind == Kind::kValue || question.kind == Kind::kIdentity) {
      const nb::object answer = Ask(question);
      if (answer.ptr() == question.answer) return true;
      if (question.kind == Kind::kIdentity || !answer.is_valid()) return false;
      const int equal = PyObject_RichCompareBool(answer.ptr(), question.answer, Py_EQ);
      if (equal < 0) ForgetException();
      return equal == 1;
    }
    return Measure(question, scratch) &&
           std::ranges::equal(scratch,
                              std::span(geometries_).subspan(question.first, question.count));
  }

  Links links_;
  GeometryReader reader_;
  std::vector<PyObject*> subjects_;
  std::vector<Question> questions_;
  std::vector<nb::object> values_;
  std::vector<int64_t> geometries_;
  bool is_sealed_ = false;
};

// Adapts a method of Links to be a method of Watch.
template <typename... Arguments>
auto OfLinks(void (Links::*method)(Arguments...)) {
  return [method](Watch& watch, Arguments... arguments) { (watch.links().*method)(arguments...); };
}

}  // namespace

void BindWatch(nb::module_& module) {
  using nb::literals::operator""_a;
  const nb::class_<Hold> hold(module, "Hold");
  nb::class_<Watch>(module, "Watch")
      .def(nb::init<nb::handle, nb::dict>())
      .def("keep", OfLinks(&Links::Keep), "value"_a.none())
      .def("instance", OfLinks(&Links::AddInstance))
      .def("entries", OfLinks(&Links::AddEntries), "table"_a, "ignored"_a.none() = nb::none())
      .def("entry", OfLinks(&Links::AddEntry))
      .def("attributes", OfLinks(&Links::AddAttributes))
      .def("elements", OfLinks(&Links::AddElements))
      .def("slot", OfLinks(&Links::AddSlot))
      .def("referent", OfLinks(&Links::AddReferent))
      .def("value",
           [](Watch& watch, nb::handle subject, nb::handle function) {
             watch.AddQuestion(Watch::Kind::kValue, subject, function);
           })
      .def("identity",
           [](Watch& watch, nb::handle subject, nb::handle function) {
             watch.AddQuestion(Watch::Kind::kIdentity, subject, function);
           })
      .def("geometry", &Watch::AddGeometry, "subject"_a, "export"_a.none())
      .def("seal", &Watch::Seal)
      .def("check", &Watch::Check);
}

}  // namespace rdmad::python
