#include "python/modules.h"

#include <algorithm>
#include <array>
#include <unordered_map>
#include <unordered_set>

#include "python/lifetimes.h"
#include "python/module_tree.h"
#include "python/objects.h"

namespace tapeline {
namespace {

struct Model {
  std::string name;
  PyObject* root;  // null once it has died
};

struct Home {
  std::shared_ptr<Model> model;  // outlives its root: a backward pass can run the layers again
  std::string path;              // the first, which its parameters are listed under
  bool is_shared = false;        // several parents hold it, or a module above it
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
  if (entry && entry.mapped().model) entry.mapped().model->root = nullptr;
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

Home* home_of(PyObject* module, const Model* in_model = nullptr) {
  const auto entry = watched.find(module);
  if (entry == watched.end()) return nullptr;
  std::vector<Home>& homes = entry->second.homes;
  const auto found = std::find_if(homes.rbegin(), homes.rend(), [&](const Home& home) {
    return !in_model || home.model.get() == in_model;
  });
  return found == homes.rend() ? nullptr : &*found;
}

// What a program builds anew for each call, such as a loss or a slice of its layers, has none.
bool has_new_parameters(const Tree& tree) {
  return std::ranges::any_of(tree.members, [](const Member& member) {
    return has_own_parameters(member.module) && !home_of(member.module);
  });
}

auto& models_of_class = *new std::unordered_map<std::string, int>;

std::shared_ptr<Model> new_model(PyObject* root, const Tree& tree) {
  std::string name = class_of(root);
  const int number = has_new_parameters(tree) ? ++models_of_class[name] : 1;
  if (number > 1) name += '#' + std::to_string(number);
  return watch(root).model = std::make_shared<Model>(std::move(name), root);
}

Id define_module(Lane& lane, Id within, std::string_view model, std::string_view path,
                 std::string_view class_name) {
  const uint64_t key = key_of(Key::kModuleContent, uint64_t{within}, model, path, class_name);
  const Id id = lane.find(key);
  return id ? id : lane.define(key, NoteKind::kModule, {within}, {model, path, class_name});
}

Id define_member(Lane& lane, const Model& model, const Member& member) {
  return define_module(lane, 0, model.name, member.path, class_of(member.module));
}

// A second name within one parent does not count: no stack tells those apart.
void mark_shared(const Model& model, const Tree& tree) {
  std::unordered_set<PyObject*> marked;
  for (const auto* group : {&tree.members, &tree.repeats}) {
    for (const auto& [module, path] : *group) {
      const Home& home = *home_of(module, &model);
      const bool is_shared = home.is_shared || parent_of(home.path) != parent_of(path);
      if (!is_shared || marked.contains(module)) continue;
      for (const Member& inner : tree_of(module, "").members) {
        marked.insert(inner.module);
        if (Home* inner_home = home_of(inner.module, &model)) inner_home->is_shared = true;
      }
    }
  }
}

void settle(Lane& lane, const std::shared_ptr<Model>& model, const Tree& tree,
            OnModuleFound found) {
  for (const Member& member : tree.members) {
    if (home_of(member.module, model.get())) continue;
    std::vector<Home>& homes = watch(member.module).homes;
    std::erase_if(homes, [](const Home& old) { return !old.model->root; });
    homes.push_back({model, member.path});
    found(member.module, define_member(lane, *model, member));
  }
  mark_shared(*model, tree);
}

// The model of the outermost holder that has the last one in it. Null for a module that a forward
// method has made on the spot.
std::shared_ptr<Model> model_of(Lane& lane, std::span<const Holder> holders, bool is_in_call,
                                OnModuleFound found) {
  PyObject* const module = unwrapped(holders.back().module);
  for (const Holder& outer : holders) {
    PyObject* const holder = unwrapped(outer.module);
    const Home* home = home_of(holder);
    auto model = home ? home->model : nullptr;
    if (model && home_of(module, model.get())) return model;
    const Tree tree = tree_of(holder, home ? home->path : "");
    if (std::ranges::find(tree.members, module, &Member::module) == tree.members.end()) continue;
    if (!model && is_in_call && !has_new_parameters(tree)) return nullptr;
    if (!model) model = new_model(holder, tree);
    settle(lane, model, tree, found);
    return model;
  }
  return nullptr;
}

// Beneath the innermost of its callers that holds it.
std::string shared_path(Lane& lane, const Model& model, std::span<const Member> callers,
                        PyObject* module) {
  for (auto caller = callers.rbegin(); caller != callers.rend(); ++caller) {
    if (caller->module == module) return caller->path;
  }
  for (auto caller = callers.rbegin(); caller != callers.rend(); ++caller) {
    const std::vector<Member> way = way_down(*caller, module);
    if (way.empty()) continue;
    // For the classes of the lists on the way, and so that the reader finds TorchScript's layers.
    for (const Member& member : way) {
      if (member.module) define_member(lane, model, member);
    }
    if (is_scripted(module)) {
      for (const Member& inner : tree_of(module, way.back().path).members) {
        define_member(lane, model, inner);
      }
    }
    return way.back().path;
  }
  return home_of(module, &model)->path;
}

Id name_by_callers(Lane& lane, const Model& model, std::span<const Holder> holders) {
  std::vector<Member> callers;
  if (model.root) callers.push_back({model.root, ""});
  for (const Holder& holder : holders) {
    PyObject* const module = unwrapped(holder.module);
    const Home* home = home_of(module, &model);
    if (!home) continue;
    callers.push_back(
        {module, home->is_shared ? shared_path(lane, model, callers, module) : home->path});
  }
  return define_member(lane, model, callers.back());
}

}  // namespace

ModuleName name_module(Lane& lane, std::span<const Holder> holders, const ModuleName& enclosing,
                       OnModuleFound found) {
  for (const Holder& holder : holders) watch(holder.module);
  const auto model = model_of(lane, holders, enclosing.id, found);
  if (!model) return enclosing;
  PyObject* const module = unwrapped(holders.back().module);
  if (const Home& home = *home_of(module, model.get()); !home.is_shared) {
    const Id id = define_member(lane, *model, {module, home.path});
    return {id, id, false};
  }
  std::vector<Holder> called(holders.begin(), holders.end());
  std::erase_if(called, [](const Holder& holder) { return !holder.is_called; });
  const Id id = name_by_callers(lane, *model, holders);
  return {id, called.size() == holders.size() ? id : name_by_callers(lane, *model, called), true};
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
