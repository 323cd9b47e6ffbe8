// span, push, pop, mark, counter and step. They are C functions so that they cost no more than an
// empty context manager.
#pragma once

#include "python/cpython.h"

namespace tapeline {

bool add_annotations(PyObject* module);
void add_count(PyObject* name, double value);
bool is_span(PyObject* object);

}  // namespace tapeline
