#pragma once

#include <cstdint>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "client/python/native/bridge.h"

namespace rdmad::python {

// A record of which Python objects refer to which, from a root down, so that a change can be
// noticed quickly.
//
// Links owns none of those objects, because that would keep weights alive and change the reference
// counts that the package reads. Dereferencing them is still safe: each link starts at an object
// that an earlier link has just found in its place, and no Python code runs in between. A new
// object at an old address is harmless, because its type is compared before anything else is read.
//
// Every method needs the GIL. A method that adds a link throws unless its object has been reached:
// it is the root, was kept, or is the target of an earlier link.
class Links {
 public:
  // `stand_ins` is as for AreIntact, and applies while links are added.
  Links(nb::handle root, nb::dict stand_ins);

  // Keeps the object alive, which makes it count as reached.
  void Keep(nb::handle object);

  // These implement the methods of Watch that _core.pyi describes.
  void AddInstance(nb::handle object);
  void AddEntries(const nb::dict& table, nb::handle ignored);
  void AddEntry(const nb::dict& table, const nb::str& key);
  void AddAttributes(nb::handle object, const nb::tuple& names);
  void AddElements(nb::handle sequence);
  void AddSlot(nb::handle object, nb::handle descriptor);
  void AddReferent(nb::handle reference);

  void CheckReached(nb::handle object) const;

  // Frees the state that is needed only for adding links.
  void Seal();

  // Returns whether every link still holds. If so, every reached object is alive until Python code
  // next runs. Below the root, a dict's value also matches if `stand_ins` maps its id to the
  // expected value.
  bool AreIntact(nb::handle root, const nb::dict& stand_ins);

 private:
  enum class Kind : uint8_t {
    kInstance,
    kEntries,
    kEntry,
    kAttributes,
    kElements,
    kSlot,
    kReferent
  };

  struct Link {
    PyObject* object;
    PyTypeObject* type;
    PyObject* table;   // The dict that the link looks in, if any.
    PyObject* key;     // A name, a tuple of names, or a descriptor.
    uint64_t version;  // The dict's version when it last matched. Zero if unknown.
    uint32_t first;    // The index of the link's first target in `targets_`.
    uint32_t count;
    Kind kind;
  };

  void Begin(Kind kind, nb::handle object, nb::handle table, nb::handle key);
  void AddTarget(PyObject* target);
  void Own(nb::handle object);
  bool IsIntact(Link& link, const nb::dict& stand_ins) const;
  bool TableMatches(const Link& link, const nb::dict& stand_ins, bool& stood_in) const;

  PyObject* const root_;
  nb::dict stand_ins_;
  std::vector<Link> links_;
  std::vector<PyObject*> targets_;
  std::vector<nb::object> owned_;
  absl::flat_hash_set<PyObject*> reached_;
  absl::flat_hash_set<PyObject*> is_owned_;
};

}  // namespace rdmad::python
