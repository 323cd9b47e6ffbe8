// CPython's frame layout, which differs in each version. The layouts come from the interpreter's
// own headers; a version that this file does not know gets no frames at all.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>

#if PY_VERSION_HEX < 0x030f0000 && !defined(Py_GIL_DISABLED) && !defined(TAPELINE_NO_FRAMES)
#define TAPELINE_KNOWS_FRAMES 1
#define Py_BUILD_CORE 1
#include <internal/pycore_frame.h>
#if PY_VERSION_HEX >= 0x030e0000
#include <internal/pycore_interpframe_structs.h>
#endif
#undef Py_BUILD_CORE
#else
#define TAPELINE_KNOWS_FRAMES 0
#endif

namespace tapeline::cpython {

inline constexpr bool kKnowsFrames = TAPELINE_KNOWS_FRAMES;

#if TAPELINE_KNOWS_FRAMES

using Frame = _PyInterpreterFrame;

#if PY_VERSION_HEX >= 0x030e0000
inline PyObject* object_in(_PyStackRef reference) {
  return reinterpret_cast<PyObject*>(reference.bits & ~uintptr_t{3});
}
#else
inline PyObject* object_in(PyObject* reference) { return reference; }
#endif

inline PyCodeObject* code_of(const Frame& frame) {
#if PY_VERSION_HEX >= 0x030d0000
  return reinterpret_cast<PyCodeObject*>(object_in(frame.f_executable));
#else
  return frame.f_code;
#endif
}

inline const void* instruction_of(const Frame& frame) {
#if PY_VERSION_HEX >= 0x030d0000
  return frame.instr_ptr;
#else
  return frame.prev_instr;
#endif
}

// The interpreter puts a frame with no code of its own wherever C calls Python.
inline bool is_placeholder(const Frame& frame) { return frame.owner > FRAME_OWNED_BY_FRAME_OBJECT; }
// Once a frame has returned, the locals of later calls take its memory.
inline bool is_overwritten(const Frame& frame) {
#if PY_VERSION_HEX >= 0x030c0000
  return static_cast<unsigned char>(frame.owner) > FRAME_OWNED_BY_CSTACK;
#else
  return static_cast<unsigned char>(frame.owner) > FRAME_OWNED_BY_FRAME_OBJECT;
#endif
}
inline bool is_resumable(const Frame& frame) { return frame.owner == FRAME_OWNED_BY_GENERATOR; }
// A stack begins where C called Python. Any other frame that has no caller has yielded, or is
// being set up or overwritten.
inline bool can_be_outermost(const Frame& frame) {
#if PY_VERSION_HEX >= 0x030c0000
  return is_placeholder(frame);
#else
  return frame.is_entry && !is_resumable(frame);
#endif
}
inline PyObject* local_of(const Frame& frame, int index) {
  return object_in((&frame.localsplus[0])[index]);
}

using Local = std::remove_extent_t<decltype(Frame::localsplus)>;
inline const Local* address_of_local(const Frame* frame, int index) {
  return &frame->localsplus[0] + index;
}

inline Frame* const* current_frame_slot(const PyThreadState& thread) {
#if PY_VERSION_HEX >= 0x030d0000
  return &thread.current_frame;
#else
  return &thread.cframe->current_frame;
#endif
}

inline PyCodeObject* code_of(PyFrameObject* frame) { return code_of(*frame->f_frame); }
inline void mute_line_events(PyFrameObject* frame) { frame->f_trace_lines = 0; }

// Tells one call from the next, though both have the same frame address: each call to a function
// with `**kwargs` gets a new dict, which only that call can see.
inline uint64_t identity_of_new_dict(PyObject* object, uint64_t previous) {
  auto* dict = reinterpret_cast<PyDictObject*>(object);
#if PY_VERSION_HEX >= 0x030e0000
  // Dicts have no version any more, but bits 12 to 31 of this field are unused and start as 0.
  constexpr uint64_t kFirst = 1 << 12, kUnused = 0xfffff000;
  if (!(dict->_ma_watcher_tag & kUnused)) {
    dict->_ma_watcher_tag |= previous == kUnused ? kFirst : previous + kFirst;
  }
  return dict->_ma_watcher_tag & kUnused;
#else
  (void)previous;
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return dict->ma_version_tag;
#pragma GCC diagnostic pop
#endif
}

// Makes a byte-for-byte copy of a code object fit for PyCode_Addr2Line.
inline void drop_line_caches(PyCodeObject& copy) {
#if PY_VERSION_HEX >= 0x030c0000
  copy._co_monitoring = nullptr;
#else
  copy._co_linearray = nullptr;
#endif
}

// A copy of the frame of a coroutine or generator, and what the object around it says.
struct Resumable {
  Frame frame;
  bool is_generator, is_suspended, is_running;
};

// Coroutines and both kinds of generator have one layout.
inline constexpr size_t kFrameInGenerator = offsetof(PyGenObject, gi_iframe);

inline bool is_resumable_type(const PyTypeObject* type) {
  return type == &PyCoro_Type || type == &PyGen_Type || type == &PyAsyncGen_Type;
}

// The object may have died, and its memory may hold anything.
template <class Read>
std::optional<Resumable> read_resumable(const Frame* frame, Read read) {
  alignas(PyGenObject) char bytes[kFrameInGenerator + sizeof(Frame)];
  if (!read(bytes, reinterpret_cast<const char*>(frame) - kFrameInGenerator, sizeof bytes)) {
    return std::nullopt;
  }
  const auto& object = *reinterpret_cast<const PyGenObject*>(bytes);
  const PyTypeObject* type = object.ob_base.ob_type;
  if (!is_resumable_type(type)) return std::nullopt;
  const int state = object.gi_frame_state;
  return Resumable{*reinterpret_cast<const Frame*>(bytes + kFrameInGenerator), type == &PyGen_Type,
                   state > FRAME_CREATED && state < FRAME_EXECUTING, state == FRAME_EXECUTING};
}

// What a suspended frame awaits is on top of its stack. Null for a future, which has no frame.
template <class Read>
const Frame* frame_awaited_by(const Frame& copy, [[maybe_unused]] const Frame* address, Read read) {
#if PY_VERSION_HEX >= 0x030e0000
  const Local* top = copy.stackpointer - 1;
#else
  const Local* top = address_of_local(address, copy.stacktop - 1);
#endif
  Local local;
  struct {
    PyObject head;
    const char* generator;  // of the object with which `async for` awaits an item
  } awaited;
  if (!read(&local, top, sizeof local) || !read(&awaited, object_in(local), sizeof awaited)) {
    return nullptr;
  }
  const PyTypeObject* type = awaited.head.ob_type;
  const char* object = reinterpret_cast<const char*>(object_in(local));
  if (type == &_PyAsyncGenASend_Type) {
    object = awaited.generator;
  } else if (type != &PyCoro_Type && type != &PyGen_Type) {
    return nullptr;
  }
  return reinterpret_cast<const Frame*>(object + kFrameInGenerator);
}

#else

struct Frame {
  Frame* previous;
};
inline PyCodeObject* code_of(const Frame&) { return nullptr; }
inline const void* instruction_of(const Frame&) { return nullptr; }
inline bool is_placeholder(const Frame&) { return true; }
inline bool is_overwritten(const Frame&) { return false; }
inline bool is_resumable(const Frame&) { return false; }
inline bool can_be_outermost(const Frame&) { return true; }
inline PyObject* local_of(const Frame&, int) { return nullptr; }
using Local = PyObject*;
inline PyObject* object_in(Local local) { return local; }
inline const Local* address_of_local(const Frame*, int) { return nullptr; }
inline Frame* const* current_frame_slot(const PyThreadState&) {
  static Frame* const none = nullptr;
  return &none;
}
inline PyCodeObject* code_of(PyFrameObject*) { return nullptr; }
inline void mute_line_events(PyFrameObject*) {}
inline uint64_t identity_of_new_dict(PyObject*, uint64_t) { return 0; }
inline void drop_line_caches(PyCodeObject&) {}
struct Resumable {
  Frame frame;
  bool is_generator, is_suspended, is_running;
};
template <class Read>
std::optional<Resumable> read_resumable(const Frame*, Read) {
  return std::nullopt;
}
template <class Read>
const Frame* frame_awaited_by(const Frame&, const Frame*, Read) {
  return nullptr;
}

#endif

// A thread may read its own frames without the GIL: only it can change them.
inline const Frame* current_frame() {
  const PyThreadState* thread = PyGILState_GetThisThreadState();
  return thread ? *current_frame_slot(*thread) : nullptr;
}

}  // namespace tapeline::cpython
