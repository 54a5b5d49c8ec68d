#include "client/python/native/links.h"

#include <algorithm>
#include <ranges>
#include <span>
#include <utility>

#include "absl/cleanup/cleanup.h"

namespace rdmad::python {
namespace {

// How far ahead to prefetch. The objects are scattered, so cache misses would dominate.
constexpr size_t kLinksAhead = 16;

// How a dict begins in Python 3.10 to 3.12. The stable ABI hides this layout, but those releases
// are closed to change. Later releases keep no version tag that can be relied on.
struct VersionedDict {
  PyObject header;
  Py_ssize_t size;
  uint64_t version;
};

bool DictsHaveVersions() {
  return nb::cast<uint32_t>(nb::handle(PySys_GetObject("hexversion"))) < 0x030D0000;
}

// Returns the dict's version tag, which is unique among dicts and changes with every modification.
// Returns zero if this Python has no reliable tag. The caller must then compare the entries.
uint64_t VersionOf(PyObject* table) {
  static const bool has_version = DictsHaveVersions();
  return has_version ? reinterpret_cast<VersionedDict*>(table)->version : 0;
}

// Turns a new reference into a borrowed one, so the object must have another owner. If `owned` is
// null, clears the Python error and returns null.
PyObject* Borrow(PyObject* owned) {
  if (owned == nullptr) PyErr_Clear();
  Py_XDECREF(owned);
  return owned;
}

PyObject* AttributesOf(PyObject* object) {
  return Borrow(PyObject_GenericGetDict(object, nullptr));
}

PyObject* SlotOf(PyObject* object, PyObject* descriptor) {
  const auto get =
      reinterpret_cast<descrgetfunc>(PyType_GetSlot(Py_TYPE(descriptor), Py_tp_descr_get));
  return Borrow(get(descriptor, object, nullptr));
}

PyObject* ReferentOf(PyObject* reference) { return Borrow(PyObject_CallNoArgs(reference)); }

// Borrowed references to the elements of a list or a tuple.
auto ElementsOf(PyObject* sequence) {
  const auto get = PyList_CheckExact(sequence) ? PyList_GetItem : PyTuple_GetItem;
  return std::views::iota(Py_ssize_t{0}, Py_SIZE(sequence)) |
         std::views::transform([=](Py_ssize_t index) { return get(sequence, index); });
}

// Returns the original object if `value` is a stand-in, and otherwise `value`.
PyObject* StoodFor(PyObject* value, const nb::dict& stand_ins) {
  if (value == nullptr || stand_ins.empty()) return value;
  const nb::int_ id(reinterpret_cast<uintptr_t>(value));
  PyObject* original = PyDict_GetItem(stand_ins.ptr(), id.ptr());
  return original == nullptr ? value : original;
}

}  // namespace

Links::Links(nb::handle root, nb::dict stand_ins)
    : root_(root.ptr()), stand_ins_(std::move(stand_ins)), reached_({root_}) {}

void Links::Keep(nb::handle object) {
  Own(object);
  reached_.insert(object.ptr());
}

void Links::Own(nb::handle object) {
  if (object.is_valid() && is_owned_.insert(object.ptr()).second)
    owned_.push_back(nb::borrow(object));
}

void Links::CheckReached(nb::handle object) const {
  if (!reached_.contains(object.ptr()))
    throw nb::value_error("nothing that is watched leads to it");
}

void Links::Begin(Kind kind, nb::handle object, nb::handle table, nb::handle key) {
  CheckReached(object);
  Own(object.type());
  Own(key);
  links_.push_back({.object = object.ptr(),
                    .type = Py_TYPE(object.ptr()),
                    .table = table.ptr(),
                    .key = key.ptr(),
                    .first = static_cast<uint32_t>(targets_.size()),
                    .kind = kind});
}

void Links::AddTarget(PyObject* target) {
  targets_.push_back(target);
  ++links_.back().count;
  if (target != nullptr) reached_.insert(target);
}

void Links::AddInstance(nb::handle object) { Begin(Kind::kInstance, object, {}, {}); }

void Links::AddEntries(const nb::dict& table, nb::handle ignored) {
  Begin(Kind::kEntries, table, table, {});
  for (const auto& [key, value] : table) {
    Own(key);
    AddTarget(key.ptr());
    const bool is_ignored =
        PySet_Check(ignored.ptr()) && nb::borrow<nb::set>(ignored).contains(key);
    AddTarget(is_ignored ? nullptr : StoodFor(value.ptr(), stand_ins_));
  }
}

void Links::AddEntry(const nb::dict& table, const nb::str& key) {
  Begin(Kind::kEntry, table, table, key);
  AddTarget(StoodFor(PyDict_GetItem(table.ptr(), key.ptr()), stand_ins_));
}

void Links::AddAttributes(nb::handle object, const nb::tuple& names) {
  PyObject* table = AttributesOf(object.ptr());
  if (table == nullptr) throw nb::value_error("it has no __dict__");
  Begin(Kind::kAttributes, object, table, names);
  for (const nb::handle name : names) AddTarget(PyDict_GetItem(table, name.ptr()));
}

void Links::AddElements(nb::handle sequence) {
  if (!PyList_CheckExact(sequence.ptr()) && !PyTuple_CheckExact(sequence.ptr()))
    throw nb::value_error("it is neither a list nor a tuple");
  Begin(Kind::kElements, sequence, {}, {});
  for (PyObject* element : ElementsOf(sequence.ptr())) AddTarget(element);
}

void Links::AddSlot(nb::handle object, nb::handle descriptor) {
  if (!Py_IS_TYPE(descriptor.ptr(), &PyMemberDescr_Type)) throw nb::value_error("it is no slot");
  Begin(Kind::kSlot, object, {}, descriptor);
  AddTarget(SlotOf(object.ptr(), descriptor.ptr()));
}

void Links::AddReferent(nb::handle reference) {
  if (!PyWeakref_CheckRefExact(reference.ptr())) throw nb::value_error("it is no weak reference");
  Keep(reference);
  Begin(Kind::kReferent, reference, {}, {});
  AddTarget(ReferentOf(reference.ptr()));
}

void Links::Seal() {
  stand_ins_ = nb::dict();
  reached_ = decltype(reached_)();
  is_owned_ = decltype(is_owned_)();
  links_.shrink_to_fit();
  targets_.shrink_to_fit();
}

bool Links::AreIntact(nb::handle root, const nb::dict& stand_ins) {
  if (root.ptr() != root_) return false;
  const bool was_collecting = PyGC_Disable() != 0;  // A collection would run finalisers.
  const absl::Cleanup resume = [was_collecting] {
    if (was_collecting) PyGC_Enable();
  };
  for (size_t i = 0; i < links_.size(); ++i) {
    const Link& later = links_[std::min(i + kLinksAhead, links_.size() - 1)];
    __builtin_prefetch(later.object);
    __builtin_prefetch(later.table);
    if (!IsIntact(links_[i], stand_ins)) return false;
  }
  return true;
}

bool Links::IsIntact(Link& link, const nb::dict& stand_ins) const {
  if (Py_TYPE(link.object) != link.type) return false;
  const auto targets = std::span(targets_).subspan(link.first, link.count);
  switch (link.kind) {
    case Kind::kInstance:
      return true;
    case Kind::kElements:
      return std::ranges::equal(ElementsOf(link.object), targets);
    case Kind::kSlot:
      return SlotOf(link.object, link.key) == targets[0];
    case Kind::kReferent:
      return ReferentOf(link.object) == targets[0];
    case Kind::kAttributes:
      if (AttributesOf(link.object) != link.table) return false;
      break;
    case Kind::kEntries:
    case Kind::kEntry:
      break;
  }
  const uint64_t version = VersionOf(link.table);
  if (version != 0 && version == link.version) return true;
  bool stood_in = false;
  if (!TableMatches(link, stand_ins, stood_in)) return false;
  // A match through a stand-in is not cached: an unchanged dict does not keep the original alive.
  link.version = stood_in ? 0 : version;
  return true;
}

bool Links::TableMatches(const Link& link, const nb::dict& stand_ins, bool& stood_in) const {
  const auto targets = std::span(targets_).subspan(link.first, link.count);
  const auto matches = [&](PyObject* value, PyObject* expected) {
    if (value == expected) return true;
    stood_in = link.table != root_ && StoodFor(value, stand_ins) == expected;
    return stood_in;
  };
  if (link.kind == Kind::kEntry) return matches(PyDict_GetItem(link.table, link.key), targets[0]);
  if (link.kind == Kind::kAttributes) {
    return std::ranges::equal(ElementsOf(link.key), targets, [&](PyObject* name, PyObject* value) {
      return PyDict_GetItem(link.table, name) == value;
    });
  }
  if (2 * static_cast<size_t>(PyDict_Size(link.table)) != targets.size()) return false;
  Py_ssize_t position = 0;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (size_t i = 0; PyDict_Next(link.table, &position, &key, &value) != 0; i += 2) {
    if (key != targets[i]) return false;
    if (targets[i + 1] != nullptr && !matches(value, targets[i + 1])) return false;
  }
  return true;
}

}  // namespace rdmad::python
