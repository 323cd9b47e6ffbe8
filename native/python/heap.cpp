#include "python/heap.h"

#include <algorithm>
#include <bitset>
#include <vector>

#include "python/objects.h"

namespace tapeline {
namespace {

// Each tracked object follows its links in a circular list. A generation is the head of one.
struct Links {
  uintptr_t next, previous;  // with flags in their lowest two bits
};

struct Generation {
  Links head;
  int threshold, count;
};

constexpr int kGenerations = 3;

const Links* linked(uintptr_t link) { return reinterpret_cast<const Links*>(link & ~uintptr_t{3}); }

// Null unless this Python is laid out as expected. A new object is the last of the youngest.
const Generation* find_generations(int youngest_threshold) {
  const Owned probe(cpython::kKnowsFrames ? PyList_New(0) : nullptr);
  if (!probe) return nullptr;
  const Links* last = reinterpret_cast<const Links*>(probe.get()) - 1;
  const auto* youngest = reinterpret_cast<const Generation*>(linked(last->next));
  const bool is_head =
      linked(youngest->head.previous) == last && youngest->threshold == youngest_threshold;
  return is_head ? youngest : nullptr;
}

class Search {
 public:
  explicit Search(PyObject* types) {
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(types); ++at) {
      types_.push_back(PyTuple_GET_ITEM(types, at));
      may_be_wanted_.set(slot_of(types_.back()));
    }
  }

  // The time goes to waiting for memory, so it walks from both ends at once.
  void walk(const Links* head) {
    const Links *front = linked(head->next), *back = linked(head->previous);
    while (front != head) {
      fetch_around(front, back);
      look_at(front);
      if (front == back) return;
      look_at(back);
      if ((front = linked(front->next)) == back) return;
      back = linked(back->previous);
    }
  }

  std::vector<Owned> found;

 private:
  static constexpr size_t kSlots = 4096;

  static size_t slot_of(const void* type) {
    return (reinterpret_cast<uintptr_t>(type) >> 4) % kSlots;
  }

  // Objects that follow one another in a list were mostly made so, and lie close together.
  static void fetch_around(const Links* front, const Links* back) {
    for (uintptr_t bytes = 64; bytes < 1024; bytes += 64) {
      __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(front) + bytes));
      __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(back) - bytes));
    }
  }

  void look_at(const Links* links) {
    auto* object = reinterpret_cast<PyObject*>(const_cast<Links*>(links + 1));
    const void* type = Py_TYPE(object);
    if (may_be_wanted_[slot_of(type)] && std::ranges::count(types_, type)) {
      found.emplace_back(Py_NewRef(object));
    }
  }

  std::vector<const void*> types_;
  std::bitset<kSlots> may_be_wanted_;
};

PyObject* objects_of_types(PyObject*, PyObject* args) {
  PyObject* types;
  int youngest_threshold;
  if (!PyArg_ParseTuple(args, "O!i", &PyTuple_Type, &types, &youngest_threshold)) return nullptr;
  const Generation* generations = find_generations(youngest_threshold);
  if (!generations) return PyErr_Occurred() ? nullptr : Py_NewRef(Py_None);
  Search search(types);
  // No object may be made until this is over: that could start a collection.
  for (int number = 0; number < kGenerations; ++number) search.walk(&generations[number].head);
  PyObject* list = PyList_New(search.found.size());
  for (size_t at = 0; list && at < search.found.size(); ++at) {
    PyList_SET_ITEM(list, at, search.found[at].release());
  }
  return list;
}

}  // namespace

PyMethodDef heap_functions[] = {{"objects_of_types", objects_of_types, METH_VARARGS, nullptr}, {}};

}  // namespace tapeline
