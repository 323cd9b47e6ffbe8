#include "python/modules.h"

#include <algorithm>
#include <array>
#include <unordered_map>
#include <unordered_set>

#include "python/lifetimes.h"
#include "python/objects.h"

namespace tapeline {
namespace {

struct Model {
  std::string name;
  bool root_is_alive = true;
};

struct Home {
  std::shared_ptr<Model> model;  // outlives its root: a backward pass can run the layers again
  std::string path;
};

struct Watched {
  Owned weak_reference;
  std::shared_ptr<Model> model;  // if this module is a root
  std::vector<Home> homes;       // one for each model that holds it, newest last
};

auto& watched = *new std::unordered_map<PyObject*, Watched>;

// The top half of a chain's key, and its module. A newer chain simply takes an older one's slot.
std::array<std::atomic<uint64_t>, 1 << 15> published;

PyObject* on_module_death(PyObject* address, PyObject*) {
  auto* module = static_cast<PyObject*>(PyLong_AsVoidPtr(address));
  ++deaths_near(module);
  const auto entry = watched.extract(module);
  if (entry && entry.mapped().model) entry.mapped().model->root_is_alive = false;
  Py_RETURN_NONE;
}

Watched& watch(PyObject* module) {
  static PyMethodDef definition{"on_module_death", on_module_death, METH_O, nullptr};
  Watched& entry = watched[module];
  if (!entry.weak_reference) {
    const Owned address(PyLong_FromVoidPtr(module));
    const Owned callback(address ? PyCFunction_New(&definition, address.get()) : nullptr);
    if (callback) entry.weak_reference.reset(PyWeakref_NewRef(module, callback.get()));
  }
  return entry;
}

std::string class_of(PyObject* module) {
  // Scripted modules all share one Python class, and keep the original's name in C++.
  PyObject* scripted = own_attribute(module, "_c");
  if (scripted && std::string_view(Py_TYPE(scripted)->tp_name).ends_with("ScriptModule")) {
    const Owned type(PyObject_CallMethod(scripted, "_type", nullptr));
    const Owned name(type ? PyObject_CallMethod(type.get(), "name", nullptr) : nullptr);
    if (name) return utf8(name.get());
    PyErr_Clear();
  }
  return Py_TYPE(module)->tp_name;
}

PyObject* children_of(PyObject* module) {
  if (PyObject* traced = own_attribute(module, "_actual_script_module")) module = traced;
  PyObject* children = own_attribute(module, "_modules");
  if (children && !PyDict_Check(children)) children = own_attribute(children, "_python_modules");
  return children && PyDict_Check(children) ? children : nullptr;
}

// A model has the same names with and without DDP, FSDP, checkpointing or torch.compile around it.
PyObject* unwrapped(PyObject* module) {
  PyObject* children = children_of(module);
  if (!children || PyDict_GET_SIZE(children) != 1) return module;
  const bool parallel =
      class_of(module) == "DistributedDataParallel" || class_of(module) == "DataParallel";
  for (const char* name : {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module",
                           parallel ? "module" : ""}) {
    PyObject* inner = PyDict_GetItemString(children, name);
    if (inner && inner != module) return unwrapped(inner);
  }
  return module;
}

bool is_empty(PyObject* module, const char* group) {
  PyObject* members = own_attribute(module, group);
  return members && PyDict_Check(members) && !PyDict_GET_SIZE(members);
}

using Tree = std::vector<std::pair<PyObject*, std::string>>;

// In the order of named_modules(), so that a shared module gets the same path as there.
Tree tree_of(PyObject* root, const std::string& root_path) {
  Tree tree, pending{{root, root_path}};
  std::unordered_set<PyObject*> seen;
  while (!pending.empty()) {
    const auto [module, path] = std::move(pending.back());
    pending.pop_back();
    if (!seen.insert(module).second) continue;
    tree.emplace_back(module, path);
    const size_t first_child = pending.size();
    PyObject *children = children_of(module), *name, *child;
    for (Py_ssize_t at = 0; children && PyDict_Next(children, &at, &name, &child);) {
      if (child == Py_None) continue;
      pending.emplace_back(unwrapped(child), path.empty() ? utf8(name) : path + '.' + utf8(name));
    }
    std::reverse(pending.begin() + first_child, pending.end());
  }
  return tree;
}

const Home* home_of(PyObject* module, const Model* in_model = nullptr) {
  const auto entry = watched.find(module);
  if (entry == watched.end()) return nullptr;
  const std::vector<Home>& homes = entry->second.homes;
  const auto found = std::find_if(homes.rbegin(), homes.rend(), [&](const Home& home) {
    return !in_model || home.model.get() == in_model;
  });
  return found == homes.rend() ? nullptr : &*found;
}

// What a program builds anew for each call, such as a loss or a slice of its layers, has none.
bool has_new_parameters(const Tree& tree) {
  return std::ranges::any_of(tree, [](const auto& member) {
    return !is_empty(member.first, "_parameters") && !home_of(member.first);
  });
}

auto& models_of_class = *new std::unordered_map<std::string, int>;

std::shared_ptr<Model> new_model(PyObject* root, const Tree& tree) {
  PyObject* traced = own_attribute(root, "_actual_script_module");
  std::string name = class_of(traced ? traced : root);
  const int number = has_new_parameters(tree) ? ++models_of_class[name] : 1;
  if (number > 1) name += '#' + std::to_string(number);
  return watch(root).model = std::make_shared<Model>(std::move(name));
}

Id define_module(Lane& lane, Id within, std::string_view model, std::string_view path,
                 std::string_view class_name) {
  const uint64_t key = key_of(Key::kModuleContent, uint64_t{within}, model, path, class_name);
  const Id id = lane.find(key);
  return id ? id : lane.define(key, NoteKind::kModule, {within}, {model, path, class_name});
}

}  // namespace

Id name_module(Lane& lane, std::span<PyObject* const> holders, Id enclosing, OnModuleFound found) {
  for (PyObject* holder : holders) watch(holder);
  PyObject* const module = unwrapped(holders.back());
  for (PyObject* holder : holders) {
    holder = unwrapped(holder);
    const Home* home = home_of(holder);
    auto model = home ? home->model : nullptr;
    if (!model || !home_of(module, model.get())) {
      const Tree tree = tree_of(holder, home ? home->path : "");
      if (std::ranges::find(tree, module, &Tree::value_type::first) == tree.end()) continue;
      if (!model && enclosing && !has_new_parameters(tree)) return enclosing;
      if (!model) model = new_model(holder, tree);
      for (const auto& [member, path] : tree) {
        if (home_of(member, model.get())) continue;
        std::vector<Home>& homes = watch(member).homes;
        std::erase_if(homes, [](const Home& old) { return !old.model->root_is_alive; });
        homes.push_back({model, path});
        found(member, define_module(lane, 0, model->name, path, class_of(member)));
      }
    }
    return define_module(lane, 0, model->name, home_of(module, model.get())->path,
                         class_of(module));
  }
  return enclosing;
}

Id name_submodule(Lane& lane, Id within, std::string_view path) {
  return within && !path.empty() ? define_module(lane, within, "", path, "") : within;
}

uint64_t extend_chain(uint64_t chain, const void* module) {
  return key_of(Key::kModuleAddress, chain, identity(module));
}

void publish_chain(uint64_t chain, Id module) {
  // Two slots, so that two chains that share one do not keep evicting each other.
  for (const uint64_t slot : {chain, chain >> 16}) {
    published[slot % published.size()] = chain >> 32 << 32 | module;
  }
}

Id published_module(uint64_t chain) {
  for (const uint64_t slot : {chain, chain >> 16}) {
    const uint64_t entry = published[slot % published.size()];
    if (entry >> 32 == chain >> 32) return static_cast<Id>(entry);
  }
  return 0;
}

void forget_modules() {
  for (auto& entry : published) {
    if (entry.load(std::memory_order_relaxed)) entry = 0;
  }
  watched.clear();
  models_of_class.clear();
}

}  // namespace tapeline
