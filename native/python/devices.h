// Connects native/gpu to Python, to the torch shim and to spans.
#pragma once

#include <string>

#include "core/lane.h"
#include "python/cpython.h"

namespace tapeline {

extern PyMethodDef device_functions[];

// For spans that tapeline itself opens, with the GIL. One of kind kOperator stands for work of
// torch's that no operator reports, such as a compiled graph.
inline bool times_spans = false;
void begin_timing_span(LabelKind kind, PyObject* name, Tick start);
void end_timing_span(Tick start);

void follow_detail_on_devices();
// What has finished since the last step in full. It waits for nothing.
void collect_device_work();

}  // namespace tapeline
