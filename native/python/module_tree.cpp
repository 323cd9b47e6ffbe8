#include "python/module_tree.h"

#include <algorithm>
#include <unordered_set>

#include "python/objects.h"

namespace tapeline {
namespace {

bool derives_from(PyObject* module, std::string_view class_name) {
  for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(Py_TYPE(module)->tp_mro); ++at) {
    PyObject* type = PyTuple_GET_ITEM(Py_TYPE(module)->tp_mro, at);
    if (reinterpret_cast<PyTypeObject*>(type)->tp_name == class_name) return true;
  }
  return false;
}

// The module that has a traced one's class and layers.
PyObject* behind_trace(PyObject* module) {
  PyObject* traced = own_attribute(module, "_actual_script_module");
  return traced ? traced : module;
}

PyObject* children_of(PyObject* module) {
  PyObject* children = own_attribute(behind_trace(module), "_modules");
  if (children && !PyDict_Check(children)) children = own_attribute(children, "_python_modules");
  return children && PyDict_Check(children) ? children : nullptr;
}

template <class Visit>
void for_each_child(PyObject* module, Visit visit) {
  PyObject *children = children_of(module), *name, *child;
  for (Py_ssize_t at = 0; children && PyDict_Next(children, &at, &name, &child);) {
    if (child != Py_None) visit(unwrapped(child), utf8(name));
  }
}

struct Wrapper {
  const char* child;
  const char* base_class;  // where the child's name is one that any module might use
};
constexpr Wrapper kWrappers[] = {
    {"_orig_mod", nullptr},
    {"_fsdp_wrapped_module", nullptr},
    {"_checkpoint_wrapped_module", nullptr},
    {"module", "DistributedDataParallel"},
    {"module", "DataParallel"},
    {"_forward_module", "_FabricModule"},
};

PyObject* wrapped_by(PyObject* module) {
  PyObject* children = children_of(module);
  if (!children || !PyDict_GET_SIZE(children)) return nullptr;
  for (const auto [child, base_class] : kWrappers) {
    if (base_class ? !derives_from(module, base_class) : PyDict_GET_SIZE(children) != 1) continue;
    PyObject* inner = PyDict_GetItemString(children, child);
    if (inner && inner != Py_None) return inner;
  }
  return nullptr;
}

// A class that a library made with type(), and that no `class` statement did: its Python module
// does not know it, and its name does not say that it is nested.
bool is_synthetic(PyTypeObject* type) {
  if (!PyType_HasFeature(type, Py_TPFLAGS_HEAPTYPE)) return false;
  if (utf8(reinterpret_cast<PyHeapTypeObject*>(type)->ht_qualname) != type->tp_name) return false;
  const std::string home = utf8(PyDict_GetItemString(type->tp_dict, "__module__"));
  // A notebook replaces its classes, and a worker gets the script's in a pickle.
  if (home == "__main__") return false;
  PyObject* python_module = PyDict_GetItemString(PyImport_GetModuleDict(), home.c_str());
  return python_module && !own_attribute(python_module, type->tp_name);
}

// Net for FSDPNet, and Linear for ParametrizedLinear. Null for a class in its own right.
PyTypeObject* class_behind(PyTypeObject* type) {
  if (!is_synthetic(type) || PyDict_GetItemString(type->tp_dict, "forward")) return nullptr;
  // Mixins come first, and one of those could have a name that fits too.
  auto* base = reinterpret_cast<PyTypeObject*>(
      PyTuple_GET_ITEM(type->tp_bases, PyTuple_GET_SIZE(type->tp_bases) - 1));
  const bool is_named_for_it = std::string_view(type->tp_name).ends_with(base->tp_name);
  return is_named_for_it && base->tp_base != &PyBaseObject_Type ? base : nullptr;
}

bool is_container(PyObject* module) {
  return derives_from(module, "ModuleList") || derives_from(module, "ModuleDict");
}

struct Hop {
  PyObject* module;
  std::string name;
};
using Way = std::vector<Hop>;

// One call further than `way`, which ends at `module`. A container is never called itself.
void extend(const Way& way, PyObject* module, std::unordered_set<PyObject*>& opened,
            std::vector<Way>& ways) {
  for_each_child(module, [&](PyObject* child, std::string name) {
    Way longer = way;
    longer.push_back({child, std::move(name)});
    if (is_container(child) && opened.insert(child).second) extend(longer, child, opened, ways);
    ways.push_back(std::move(longer));
  });
}

bool is_index(std::string_view name) {
  return name == "*" || name.find_first_not_of("0123456789") == name.npos;
}

// No stack says which item of a list the caller went through, so the first must not get the blame.
void merge(Way& way, const Way& other) {
  const auto is_alike = [](const Hop& one, const Hop& another) {
    return one.name == another.name || (is_index(one.name) && is_index(another.name));
  };
  if (!std::ranges::equal(way, other, is_alike)) return;
  for (size_t at = 0; at + 1 < way.size(); ++at) {
    if (way[at].module != other[at].module && way[at].name != other[at].name) {
      way[at] = {nullptr, "*"};
    }
  }
}

Way nearest_way(PyObject* caller, PyObject* layer) {
  std::unordered_set<PyObject*> opened{caller};
  std::vector<Way> ways;
  extend({}, caller, opened, ways);
  while (!ways.empty()) {
    Way found;
    for (const Way& way : ways) {
      if (way.back().module != layer) continue;
      if (found.empty()) found = way;
      merge(found, way);
    }
    if (!found.empty()) return found;
    for (const Way& way : std::exchange(ways, {})) {
      if (opened.insert(way.back().module).second) extend(way, way.back().module, opened, ways);
    }
  }
  return {};
}

}  // namespace

PyObject* unwrapped(PyObject* module) {
  constexpr int kMostWrappers = 16;  // they could hold each other
  for (int count = 0; count < kMostWrappers; ++count) {
    PyObject* inner = wrapped_by(module);
    if (!inner) break;
    module = inner;
  }
  return module;
}

std::string class_of(PyObject* module) {
  // Scripted modules all share one Python class, and keep the original's name in C++.
  if (is_scripted(module)) {
    PyObject* scripted = own_attribute(behind_trace(module), "_c");
    const Owned type(PyObject_CallMethod(scripted, "_type", nullptr));
    const Owned name(type ? PyObject_CallMethod(type.get(), "name", nullptr) : nullptr);
    if (name) return utf8(name.get());
    PyErr_Clear();
  }
  PyTypeObject* type = Py_TYPE(module);
  while (PyTypeObject* behind = class_behind(type)) type = behind;
  return type->tp_name;
}

bool is_scripted(PyObject* module) {
  module = behind_trace(module);
  return std::string_view(Py_TYPE(module)->tp_name).ends_with("ScriptModule") &&
         own_attribute(module, "_c");
}

bool training_of(PyObject* module) {
  if (!is_scripted(module)) return own_attribute(module, "training") == Py_True;
  // A frozen script has no such attribute.
  PyObject* scripted = own_attribute(behind_trace(module), "_c");
  const Owned has(PyObject_CallMethod(scripted, "hasattr", "s", "training"));
  const Owned training(
      has.get() == Py_True ? PyObject_CallMethod(scripted, "getattr", "s", "training") : nullptr);
  PyErr_Clear();
  return training.get() == Py_True;
}

bool has_own_parameters(PyObject* module) {
  PyObject* parameters = own_attribute(module, "_parameters");
  return !parameters || !PyDict_Check(parameters) || PyDict_GET_SIZE(parameters);
}

std::string joined(std::string_view path, std::string_view name) {
  return (path.empty() ? std::string() : std::string(path) + '.').append(name);
}

std::string_view parent_of(std::string_view path) {
  const size_t dot = path.rfind('.');
  return path.substr(0, dot == path.npos ? 0 : dot);
}

Tree tree_of(PyObject* root, const std::string& root_path) {
  Tree tree;
  std::vector<Member> pending{{root, root_path}};
  std::unordered_set<PyObject*> seen;
  while (!pending.empty()) {
    const Member member = std::move(pending.back());
    pending.pop_back();
    if (!seen.insert(member.module).second) {
      tree.repeats.push_back(member);
      continue;
    }
    tree.members.push_back(member);
    const size_t first_child = pending.size();
    for_each_child(member.module, [&](PyObject* child, const std::string& name) {
      pending.push_back({child, joined(member.path, name)});
    });
    std::reverse(pending.begin() + first_child, pending.end());
  }
  return tree;
}

std::vector<Member> way_down(const Member& caller, PyObject* layer) {
  std::vector<Member> way;
  for (const auto& [module, name] : nearest_way(caller.module, layer)) {
    way.push_back({module, joined(way.empty() ? caller.path : way.back().path, name)});
  }
  return way;
}

}  // namespace tapeline
