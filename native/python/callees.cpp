#include "python/callees.h"

#include <algorithm>
#include <span>

#include "core/os.h"
#include "python/codes.h"

namespace tapeline {
namespace {

constexpr int kMostWrappers = 8, kMostBases = 32;  // a dead object can lead anywhere
constexpr std::string_view kTakeFunctions[] = {"sorted", "sort", "min", "max", "reduce"};

template <class Value>
std::optional<Value> copy_of(const void* address) {
  Value value;
  return os::read_memory(&value, address, sizeof value) ? std::optional(value) : std::nullopt;
}

template <class Pointer = const void*>
Pointer pointer_at(const void* object, size_t offset) {
  return copy_of<Pointer>(static_cast<const char*>(object) + offset).value_or(nullptr);
}

const PyTypeObject* type_of(const PyObject* object) {
  return pointer_at<const PyTypeObject*>(object, offsetof(PyObject, ob_type));
}

// The start of a C string, which may end just before memory that cannot be read.
std::string name_at(const char* address) {
  constexpr size_t kPageBytes = 4096;
  char text[96] = {};
  const size_t in_page = kPageBytes - reinterpret_cast<uintptr_t>(address) % kPageBytes;
  if (!os::read_memory(text, address, sizeof text - 1)) {
    os::read_memory(text, address, std::min(in_page, sizeof text - 1));
  }
  return text;
}

std::string name_of(const PyTypeObject* type) {
  return name_at(pointer_at<const char*>(type, offsetof(PyTypeObject, tp_name)));
}

// pybind11's modules share one base class, so the file of its code may be another library's.
bool is_pybind11(const PyTypeObject* type) {
  for (int bases = 0; type && type != &PyBaseObject_Type && bases < kMostBases; ++bases) {
    if (name_of(type) == "pybind11_object") return true;
    type = pointer_at<const PyTypeObject*>(type, offsetof(PyTypeObject, tp_base));
  }
  return false;
}

// Most operands are of these, which saves reading their types.
bool is_plain(const PyTypeObject* type) {
  return type == &PyLong_Type || type == &PyFloat_Type || type == &PyUnicode_Type ||
         type == &PyList_Type || type == &PyTuple_Type || type == &PyDict_Type ||
         type == &PyModule_Type || type == &PyRangeIter_Type || type == &PyListIter_Type ||
         type == &PyBaseObject_Type;
}

// The package that the file was installed with, or else the file's own name.
std::string library_in(std::string_view file) {
  const size_t installed_at = start_of_package(file);
  const std::string_view rest = file.substr(installed_at ? installed_at : file.rfind('/') + 1);
  if (rest.starts_with("libtorch")) return "torch";  // conda keeps these outside the package
  return std::string(rest.substr(0, rest.find_first_of("/.")));
}

}  // namespace

std::string Callee::standard_module() const {
  std::string name;
  if (module_name) {
    name = copy_text(module_name, os::read_memory).value_or("");
  } else if (type) {
    name = name_of(type);
    name.resize(name.find('.') == name.npos ? 0 : name.find('.'));
  }
  return name == "builtins" ? "" : name.substr(name.starts_with('_'));
}

Callee Callees::of(Operands operands, const Objects& objects) {
  if (!operands.count) return {Callee::kInterpreter};
  if (!operands.is_call) {
    if (const auto mapped = of_mapping(objects[0])) return *mapped;
    const Callee first = of_operand(objects[0]);
    return first.owner == Callee::kInterpreter && objects[1] ? of_operand(objects[1]) : first;
  }
  const Callee callee = of_call(objects[0] ? objects[0] : objects[1]);
  if (callee.owner == Callee::kInterpreter && callee.is_builtin_call() && objects[2]) {
    if (const auto mapped = of_mapping(objects[2])) return *mapped;
  }
  // Nothing says whether it is at its own work, or in the function that it was given.
  for (const PyObject* argument : std::span(objects).subspan(2)) {
    if (callee.takes_function && argument && of_call(argument).owner != Callee::kInterpreter) {
      return {};
    }
  }
  // Builtins such as next(), list() and sum() leave the work to their argument.
  const bool has_self = objects[0] && objects[1];
  if (callee.owner == Callee::kInterpreter && callee.is_builtin_call() && !has_self && objects[2]) {
    const Callee argument = of_operand(objects[2]);
    if (argument.owner != Callee::kInterpreter && callee.standard_module().empty()) return argument;
  }
  return callee;
}

Callee Callees::of_call(const PyObject* callable) {
  for (int wrappers = 0; wrappers < kMostWrappers; ++wrappers) {
    const PyTypeObject* type = type_of(callable);
    if (!type) return {};
    if (type == &PyFunction_Type) return {Callee::kInterpreter};
    if (type == &PyType_Type) return of_class(reinterpret_cast<const PyTypeObject*>(callable));
    if (type == &PyCFunction_Type || type == &PyCMethod_Type) {
      const auto function = copy_of<PyCFunctionObject>(callable);
      if (!function) return {};
      Callee callee = of_method(function->m_ml);
      callee.module_name = function->m_module;
      if (callee.owner == Callee::kInterpreter && !function->m_module) {
        callee.type = type_of(function->m_self);
      }
      return callee;
    }
    if (type == &PyMethodDescr_Type || type == &PyClassMethodDescr_Type) {
      const auto method = copy_of<PyMethodDescrObject>(callable);
      if (!method) return {};
      Callee callee = of_method(method->d_method);
      callee.type = method->d_common.d_type;
      return callee;
    }
    if (type == &PyWrapperDescr_Type) {
      return of_code(pointer_at(callable, offsetof(PyWrapperDescrObject, d_wrapped)));
    }
    if (type != &PyMethod_Type && type != &PyInstanceMethod_Type &&
        name_of(type) != "functools.partial") {
      return of_instance(callable, type);
    }
    callable = pointer_at<const PyObject*>(callable, sizeof(PyObject));  // first in all three
  }
  return {};
}

Callee Callees::of_method(const PyMethodDef* definition) {
  const auto method = copy_of<PyMethodDef>(definition);
  if (!method) return {};
  Callee callee = of_code(method->ml_meth);
  if (callee.library == "torch" && name_at(method->ml_name) == "run_backward") {
    callee.owner = Callee::kAutograd;
  }
  if (callee.owner == Callee::kInterpreter) {
    const std::string name = name_at(method->ml_name);
    callee.takes_function = std::ranges::find(kTakeFunctions, name) != std::end(kTakeFunctions);
  }
  return callee;
}

// The function that a `map` or `filter` applies, unless that is plain Python. They can be chained.
std::optional<Callee> Callees::of_mapping(const PyObject* iterator) {
  for (int wrappers = 0; wrappers < kMostWrappers; ++wrappers) {
    const PyTypeObject* type = type_of(iterator);
    if (!type || is_plain(type)) break;
    const bool is_map = type == &PyMap_Type;
    if (!is_map && type != &PyFilter_Type && name_of(type) != "itertools.starmap") break;
    // A map has a tuple of iterators and then the function; the others, the function and then one.
    const auto fields = copy_of<std::array<const PyObject*, 2>>(iterator + 1);
    if (!fields) return Callee{};
    const Callee callee = of_call((*fields)[is_map]);
    if (callee.owner != Callee::kInterpreter || !callee.standard_module().empty()) return callee;
    iterator = is_map ? pointer_at<const PyObject*>((*fields)[0], offsetof(PyTupleObject, ob_item))
                      : (*fields)[1];
  }
  return std::nullopt;
}

Callee Callees::of_class(const PyTypeObject* address) {
  const auto type = copy_of<PyTypeObject>(address);
  if (!type) return {};
  Callee callee = of_code(type->tp_init);
  if (callee.owner == Callee::kInterpreter) callee = of_code(type->tp_new);
  callee.type = address;
  return callee.owner == Callee::kLibrary && is_pybind11(address) ? Callee{} : callee;
}

Callee Callees::of_instance(const PyObject* callable, const PyTypeObject* type_address) {
  const auto type = copy_of<PyTypeObject>(type_address);
  if (!type) return {};
  if (!type->tp_call) return {Callee::kInterpreter};  // a result has taken the callable's place
  if (type->tp_flags & Py_TPFLAGS_TYPE_SUBCLASS) {
    return of_class(reinterpret_cast<const PyTypeObject*>(callable));
  }
  // Cython's modules share the type of their functions, which begin as builtin ones do.
  if (name_at(type->tp_name).find("cython_function") != std::string::npos) {
    return of_method(pointer_at<const PyMethodDef*>(callable, offsetof(PyCFunctionObject, m_ml)));
  }
  const bool has_own = type->tp_flags & Py_TPFLAGS_HAVE_VECTORCALL;
  const void* own = has_own ? pointer_at(callable, type->tp_vectorcall_offset) : nullptr;
  const Callee callee = own ? of_code(own) : of_code(type->tp_call);
  if (callee.owner != Callee::kInterpreter) return callee;
  // A function of ctypes begins with a pointer to the address that it calls.
  if (name_at(type->tp_name).ends_with("FuncPtr")) {
    return of_code(pointer_at(pointer_at(callable, sizeof(PyObject)), 0));
  }
  return of_operand(callable);
}

// A class that is written in Python leaves it to the interpreter to free its instances.
Callee Callees::of_operand(const PyObject* object) {
  const PyTypeObject* address = type_of(object);
  for (int bases = 0; address && bases < kMostBases; ++bases) {
    if (is_plain(address)) return {Callee::kInterpreter};
    const auto type = copy_of<PyTypeObject>(address);
    if (!type) return {};
    const Callee callee = of_code(type->tp_dealloc);
    if (callee.owner != Callee::kInterpreter) return is_pybind11(address) ? Callee{} : callee;
    address = type->tp_base;
  }
  return {};
}

template <class Function>
Callee Callees::of_code(Function* function) {
  if (interpreter_file_.empty()) {
    const auto* own = files_.file_at(reinterpret_cast<const void*>(PyList_Type.tp_dealloc));
    if (!own) return {};
    interpreter_file_ = *own;
  }
  const std::string* file = files_.file_at(reinterpret_cast<const void*>(function));
  if (!file) return {};
  // A build may have any of the standard library's modules in the interpreter's own file.
  if (*file == interpreter_file_ || file->find("/lib-dynload/") != file->npos) {
    return {Callee::kInterpreter};
  }
  return {Callee::kLibrary, library_in(*file)};
}

}  // namespace tapeline
