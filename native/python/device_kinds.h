// The two kinds of gpu::Device: one of torch's, and one whose hooks are written in Python.
#pragma once

#include <stdexcept>

#include "gpu/device.h"
#include "python/objects.h"
#include "torch/host.h"

namespace tapeline {

class WithoutGil {
 public:
  WithoutGil() : thread_(PyGILState_Check() ? PyEval_SaveThread() : nullptr) {}
  ~WithoutGil() {
    if (thread_) PyEval_RestoreThread(thread_);
  }
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* const thread_;
};

class TorchDevice final : public gpu::Device {
 public:
  TorchDevice(const TorchDevices& api, int type) : api_(api), type_(type) {}
  std::vector<int> in_use;  // only Python can tell

  bool enabled() override { return true; }
  std::vector<int> each_device() override { return in_use; }
  int current() override {
    int device;
    check(api_.current(type_, &device));
    return device;
  }
  std::optional<gpu::Queue> queue(int device) override {
    gpu::Queue queue{device, 0};
    bool is_capturing;
    check(api_.current_stream(type_, device, &queue.stream, &is_capturing));
    return is_capturing ? std::nullopt : std::optional(queue);
  }
  void record(gpu::DeviceEvent& event, gpu::Queue queue) override {
    check(api_.record(type_, queue.device, queue.stream, &event));
  }
  bool is_finished(gpu::DeviceEvent event, int device) override {
    bool answer;
    check(api_.is_finished(type_, device, event, &answer));
    return answer;
  }
  double elapsed_ms(gpu::DeviceEvent from, gpu::DeviceEvent to, int device) override {
    double ms;
    check(api_.elapsed_ms(type_, device, from, to, &ms));
    return ms;
  }
  void synchronize(int device) override { check(api_.synchronize(type_, device)); }

 private:
  static void check(const char* error) {
    if (error) throw std::runtime_error(error);
  }

  const TorchDevices& api_;
  const int type_;
};

// Calls a `Registered` of record/devices.py, which has checked and converted every result.
class PythonDevice final : public gpu::Device, public gpu::Annotator {
 public:
  explicit PythonDevice(PyObject* hooks) : hooks_(Py_NewRef(hooks)) {}

  bool enabled() override { return Call(hooks_, "enabled", "()").result() == Py_True; }
  std::vector<int> each_device() override {
    const Call call(hooks_, "each_device", "()");
    std::vector<int> devices(PyList_GET_SIZE(call.result()));
    for (size_t at = 0; at < devices.size(); ++at) {
      devices[at] = PyLong_AsLong(PyList_GET_ITEM(call.result(), at));
    }
    return devices;
  }
  int current() override { return PyLong_AsLong(Call(hooks_, "current", "()").result()); }
  std::optional<gpu::Queue> queue(int device) override {
    return gpu::Queue{device, PyLong_AsLongLong(Call(hooks_, "stream", "(i)", device).result())};
  }
  void record(gpu::DeviceEvent& event, gpu::Queue queue) override {
    const Call call(hooks_, "record", "(i)", queue.device);
    Py_XDECREF(static_cast<PyObject*>(std::exchange(event, Py_NewRef(call.result()))));
  }
  bool is_finished(gpu::DeviceEvent event, int) override {
    return Call(hooks_, "is_finished", "(O)", event).result() == Py_True;
  }
  double elapsed_ms(gpu::DeviceEvent from, gpu::DeviceEvent to, int) override {
    return PyFloat_AsDouble(Call(hooks_, "elapsed", "(OO)", from, to).result());
  }
  void synchronize(int device) override { Call(hooks_, "synchronize", "(i)", device).result(); }

  // The holder may be waiting for the GIL.
  void wait_for(std::mutex& mutex) override {
    if (mutex.try_lock()) return;
    const WithoutGil released;
    mutex.lock();
  }

  void mark(const std::string& text) override { Call(hooks_, "mark", "(y)", text.c_str()); }
  void push(const std::string& text) override { Call(hooks_, "push", "(y)", text.c_str()); }
  void pop() override { Call(hooks_, "pop", "()"); }

 private:
  // Holds the GIL while it lives, and keeps the program's pending exception aside.
  class Call {
   public:
    template <class... Arguments>
    Call(PyObject* hooks, const char* method, const char* format, Arguments... arguments)
        : gil_(PyGILState_Ensure()) {
      PyErr_Fetch(&type_, &value_, &traceback_);
      result_ = PyObject_CallMethod(hooks, method, format, arguments...);
      if (result_) return;
      const bool is_interrupt = PyErr_ExceptionMatches(PyExc_KeyboardInterrupt);
      PyObject *type, *value, *traceback;
      PyErr_Fetch(&type, &value, &traceback);
      PyErr_NormalizeException(&type, &value, &traceback);
      const Owned owned[] = {Owned(type), Owned(value), Owned(traceback)};
      error_ = std::string(method) + "() raised " + utf8(Owned(PyObject_Repr(value)).get());
      PyErr_Clear();
      // Ctrl-C is meant for the program.
      if (is_interrupt) PyErr_SetInterrupt();
    }
    ~Call() {
      Py_XDECREF(result_);
      PyErr_Restore(type_, value_, traceback_);
      PyGILState_Release(gil_);
    }
    Call(const Call&) = delete;
    Call& operator=(const Call&) = delete;

    PyObject* result() const { return result_ ? result_ : throw std::runtime_error(error_); }

   private:
    const PyGILState_STATE gil_;
    PyObject *type_, *value_, *traceback_, *result_;
    std::string error_;
  };

  PyObject* const hooks_;
};

}  // namespace tapeline
