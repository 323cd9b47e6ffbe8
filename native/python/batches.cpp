#include "python/batches.h"

#include <algorithm>
#include <optional>
#include <span>

#include "python/lifetimes.h"
#include "python/objects.h"
#include "python/torch_host.h"
#include "python/training.h"

namespace tapeline {
namespace {

constexpr size_t kMostLookedAt = 32;  // of one container
constexpr size_t kMostFields = 3;     // in a list that could as well hold items

// The words of a name that goes with the input, and need not have its first dimension.
constexpr std::string_view kSideWords[] = {"cache",    "idx",    "index",    "label", "len",
                                           "length",   "mask",   "num",      "past",  "pos",
                                           "position", "target", "timestep", "type"};

bool is_side_name(PyObject* key) {
  for (std::string_view rest = ascii_of(key); !rest.empty();) {
    std::string_view word = rest.substr(0, std::ranges::find(rest, '_') - rest.begin());
    rest.remove_prefix(std::min(word.size() + 1, rest.size()));
    if (word.ends_with('s') && word != "pos") word.remove_suffix(1);
    for (const std::string_view side : kSideWords) {
      if (side.size() == word.size() && side[0] == word[0] && side == word) return true;
    }
  }
  return false;
}

struct Batch {
  const void* tensor = nullptr;
  TensorOutline outline{};
  int64_t items = 0;
};

int64_t items_in(const TensorOutline& tensor) {
  if (!tensor.has_sizes) return 0;
  return tensor.rank == 0 || (tensor.rank == 1 && tensor.is_floating) ? 1 : tensor.first_size;
}

std::span<PyObject*> entries_of(PyObject* sequence) {
  return {PySequence_Fast_ITEMS(sequence), size_t(PySequence_Fast_GET_SIZE(sequence))};
}

// Each `look` returns whether the search is over.
class Search {
 public:
  Search(PyObject* args, PyObject* kwargs) {
    if (!look_through(entries_of(args), true, false)) look_through(kwargs, true, false);
  }

  Batch found;  // lasts as long as this search, which may hold the GIL for it

 private:
  bool look_through(std::span<PyObject*> entries, bool may_open, bool is_side) {
    return std::ranges::any_of(entries.first(std::min(entries.size(), kMostLookedAt)),
                               [&](PyObject* entry) { return look(entry, may_open, is_side); });
  }

  bool look_through(PyObject* dict, bool may_open, bool is_side) {
    PyObject *key, *value;
    Py_ssize_t at = 0;
    for (size_t count = 0; count < kMostLookedAt && PyDict_Next(dict, &at, &key, &value); ++count) {
      if (value != Py_None && look(value, may_open, is_side || is_side_name(key))) return true;
    }
    return false;
  }

  bool look(PyObject* value, bool may_open, bool is_side) {
    if (is_side && found.tensor) return false;
    if (const Batch batch = batch_of(value); batch.tensor) return offer(batch, is_side);
    if (!may_open) return false;
    if (PyTuple_Check(value)) return look_through(entries_of(value), false, is_side);
    const bool is_mapping =
        PyDict_Check(value) || PyType_HasFeature(Py_TYPE(value), Py_TPFLAGS_MAPPING);
    if (!is_mapping && !PyList_Check(value)) return false;
    if (!gil_) gil_.emplace();
    if (!*gil_) return true;
    if (!is_mapping) {
      const Batch batch = list_of_items(entries_of(value));
      return batch.tensor ? offer(batch, is_side) : look_through(entries_of(value), false, is_side);
    }
    PyObject* dict = PyDict_Check(value) ? value : own_attribute(value, "data");  // a UserDict's
    return dict && PyDict_Check(dict) && look_through(dict, false, is_side);
  }

  // A mask, or a scalar such as the time in `f(t, x)`, counts only if there is nothing else.
  bool offer(const Batch& batch, bool is_side) {
    const bool is_input = !is_side && (batch.outline.rank || batch.items != 1);
    if (is_input || !found.tensor) found = batch;
    return is_input;
  }

  static Batch batch_of(PyObject* value) {
    const void* tensor = tensor_in(value);
    if (!tensor) return {};
    const TensorOutline outline = loaded_shim()->outline_tensor(tensor);
    return {tensor, outline, items_in(outline)};
  }

  // A detection model takes a list of images, but a loader's `[inputs, targets]` is a list too.
  static Batch list_of_items(std::span<PyObject*> entries) {
    Batch batch = entries.empty() ? Batch{} : batch_of(entries[0]);
    if (!batch.tensor) return {};
    const TensorOutline& first = batch.outline;
    const bool is_image = first.rank == 3 && (first.first_size == 1 || first.first_size == 3);
    bool are_fields = entries.size() <= kMostFields && !is_image && items_in(first) > 1;
    for (PyObject* entry : entries.first(std::min(entries.size(), kMostFields + 1))) {
      const auto [tensor, other, items] = batch_of(entry);
      if (!tensor || other.dtype != first.dtype || other.rank != first.rank) return {};
      are_fields &= other.first_size == first.first_size;
    }
    batch.items = entries.size();
    return are_fields ? Batch{} : batch;
  }

  std::optional<BorrowedGil> gil_;
};

}  // namespace

void note_batch(Lane& lane, Id stack, PyObject* module, PyObject* args, PyObject* kwargs) {
  if (!is_shim_attached() || !args || !PyTuple_CheckExact(args) || !PyDict_CheckExact(kwargs)) {
    return;
  }
  const std::optional<bool> training = is_training(module);
  if (!training) return;
  const Search search(args, kwargs);
  const auto& [tensor, outline, items] = search.found;
  const uint64_t key = key_of(Key::kBatch, uint64_t{*training}, outline.key);
  Id label = lane.find(key);
  if (!label) {
    const Description text = outline.key ? loaded_shim()->describe_tensor(tensor) : Description{};
    label = lane.define_label(key, LabelKind::kBatch, *training ? "training" : "eval", text.shapes,
                              text.dtypes);
  }
  lane.point(label, stack, items);
}

}  // namespace tapeline
