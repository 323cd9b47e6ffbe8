#include "python/modules.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "python/lifetimes.h"
#include "python/objects.h"

namespace tapeline {
namespace {

struct Model {
  std::string name;
};

struct Home {
  std::weak_ptr<const Model> model;
  std::string path;
};

struct Watched {
  Owned weak_reference;
  std::shared_ptr<const Model> model;  // if this module is a root
  std::vector<Home> homes;             // one for each model that holds it, newest last
};

auto& watched = *new std::unordered_map<PyObject*, Watched>;

PyObject* on_module_death(PyObject* address, PyObject*) {
  auto* module = static_cast<PyObject*>(PyLong_AsVoidPtr(address));
  ++deaths_near(module);
  watched.erase(module);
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

std::string_view class_of(PyObject* module) { return Py_TYPE(module)->tp_name; }

PyObject* children_of(PyObject* module) {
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

// Like a loss or an activation, which programs often make anew for each call.
bool is_stateless(PyObject* module) {
  for (const char* name : {"_modules", "_parameters"}) {
    PyObject* members = own_attribute(module, name);
    if (!members || !PyDict_Check(members) || PyDict_GET_SIZE(members)) return false;
  }
  return true;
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
    return in_model ? home.model.lock().get() == in_model : !home.model.expired();
  });
  return found == homes.rend() ? nullptr : &*found;
}

auto& models_of_class = *new std::unordered_map<std::string, int>;

std::shared_ptr<const Model> new_model(PyObject* root) {
  const std::string scripted = utf8(own_attribute(root, "_name"));
  std::string name = scripted.empty() ? std::string(class_of(root)) : scripted;
  const int number = is_stateless(root) ? 1 : ++models_of_class[name];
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
    auto model = home ? home->model.lock() : nullptr;
    if (!model || !home_of(module, model.get())) {
      const Tree tree = tree_of(holder, home ? home->path : "");
      if (std::ranges::find(tree, module, &Tree::value_type::first) == tree.end()) continue;
      if (!model && enclosing && is_stateless(holder)) return enclosing;
      if (!model) model = new_model(holder);
      for (const auto& [member, path] : tree) {
        if (home_of(member, model.get())) continue;
        std::vector<Home>& homes = watch(member).homes;
        std::erase_if(homes, [](const Home& old) { return old.model.expired(); });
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

void forget_modules() {
  watched.clear();
  models_of_class.clear();
}

}  // namespace tapeline
