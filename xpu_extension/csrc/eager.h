// What a fused module asks of the launcher at each call, in less time than Python and `torch.ops` would take.
#pragma once

#include "binding.h"
#include "override.h"

namespace xpu_extension {

// A number for the tensor's dtype, rank and device, autocast and grad mode. None unless it is a plain eager call in a
// block, with no hooks on saved tensors.
inline PyObject* plain_context(PyObject*, PyObject* object) {
  if (reinterpret_cast<PyObject*>(Py_TYPE(object)) != THPVariableClass || !blocks.current()) Py_RETURN_NONE;
  const auto x = py::handle(object).cast<at::Tensor>();
  const c10::DeviceType type = x.is_cuda() ? c10::kCUDA : c10::kCPU;
  if (!PlainCall(type)(dispatch_keys_of(x), {}) || is_watched() || has_saved_tensor_hooks()) Py_RETURN_NONE;
  const int64_t autocast = is_autocasting(type) ? 1 + static_cast<int64_t>(at::autocast::get_autocast_dtype(type)) : 0;
  int64_t context = x.dim() * 2 + c10::GradMode::is_enabled();
  for (int64_t field : {static_cast<int64_t>(x.scalar_type()), x.get_device() + int64_t{1}, autocast}) {
    context = context * 256 + field;
  }
  return PyLong_FromLongLong(context);
}

// The op's first result. The arguments are all given, and none has a `__torch_function__`.
inline py::object call_plainly(const c10::OperatorHandle& op, const py::tuple& values) {
  const auto& arguments = op.schema().arguments();
  torch::jit::Stack stack;
  stack.reserve(arguments.size());
  for (const c10::Argument& argument : arguments) {
    const py::object value = values[stack.size()];
    stack.push_back(is_plain_tensor(value) ? value.cast<at::Tensor>() : from_python(value, argument));
  }
  {
    py::gil_scoped_release unlocked;
    op.callBoxed(stack);
  }
  return py::cast(std::move(stack[0]).toTensor());
}

}  // namespace xpu_extension
