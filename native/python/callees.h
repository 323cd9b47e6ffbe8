// Whose native code an instruction of another thread's has gone into, from the objects that it
// works on. Needs no GIL: it reads through copies, since the objects can die meanwhile.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "kernel/code_files.h"
#include "python/bytecode.h"

namespace tapeline {

struct Callee {
  enum Owner { kUnknown, kInterpreter, kLibrary, kAutograd };
  Owner owner = kUnknown;
  std::string library = {};  // for kLibrary and kAutograd
  // For kInterpreter, which the standard library is a part of: what can name the module.
  const PyObject* module_name = nullptr;
  const PyTypeObject* type = nullptr;
  bool takes_function = false;  // as `sorted` does

  bool is_builtin_call() const { return module_name || type; }
  // Such as "zlib". Empty for a builtin.
  std::string standard_module() const;
};

class Callees {
 public:
  using Objects = std::array<const PyObject*, kMostOperands>;  // null after `operands.count`
  Callee of(Operands operands, const Objects& objects);

 private:
  Callee of_call(const PyObject* callable);
  Callee of_method(const PyMethodDef* definition);
  Callee of_class(const PyTypeObject* address);
  Callee of_instance(const PyObject* callable, const PyTypeObject* type_address);
  std::optional<Callee> of_mapping(const PyObject* iterator);
  Callee of_operand(const PyObject* object);
  template <class Function>
  Callee of_code(Function* function);

  kernel::CodeFiles files_;
  std::string interpreter_file_;
};

}  // namespace tapeline
