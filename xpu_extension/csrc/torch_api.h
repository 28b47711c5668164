// PyTorch's headers, and what the launcher needs beyond their public part.
#pragma once

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/ScalarOps.h>
#include <ATen/ThreadLocalPythonObjects.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/DynamicCast.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <structmember.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/custom_function.h>

// Declared here because their headers would double the build time. A mismatch fails when the library is loaded.
#pragma GCC visibility push(default)
extern PyObject *THPVariableClass, *ParameterClass;
c10::impl::PyInterpreter* getPyInterpreter();
namespace at::autocast {
ScalarType get_autocast_dtype(DeviceType);
}
namespace torch::jit {
pybind11::object toPyObject(c10::IValue);
c10::IValue toIValue(pybind11::handle, const c10::TypePtr&, std::optional<int32_t>);
}  // namespace torch::jit
#pragma GCC visibility pop

namespace xpu_extension {

namespace py = pybind11;

// The kernel that an op has now. The public getComputedKernelForDispatchKey keeps a token for every call until the
// process ends, which adds up when each step of a loop is a block. An explicit instantiation may name a private member.
c10::KernelFunction installed_kernel(const c10::OperatorHandle& op, c10::DispatchKey key);

template <auto definition>
struct OperatorAccess {
  friend c10::KernelFunction installed_kernel(const c10::OperatorHandle& op, c10::DispatchKey key) {
    return (op.*definition)->op.lookup(c10::DispatchKeySet(key));
  }
};
template struct OperatorAccess<&c10::OperatorHandle::operatorDef_>;

// This thread's Python objects. The public `contains` and `get` would search them three times for one.
using Stash = std::unordered_map<std::string, std::shared_ptr<c10::SafePyObject>>;
const Stash& thread_stash();

template <auto objects>
struct StashAccess {
  friend const Stash& thread_stash() { return at::impl::ThreadLocalPythonObjects::get_state().*objects; }
};
template struct StashAccess<&at::impl::ThreadLocalPythonObjects::obj_dict_>;

inline PyObject* stashed_object(const std::string& key) {
  for (const auto& [name, object] : thread_stash()) {
    if (name == key) return object->ptr(getPyInterpreter());
  }
  return nullptr;
}

// An argument as a Python kernel would receive it.
inline py::object to_python(const c10::IValue& value, const c10::Argument& argument) {
  auto borrow = [](void* object) { return py::reinterpret_borrow<py::object>(static_cast<PyObject*>(object)); };
  if (value.isInt()) {
    c10::TypePtr type = argument.real_type();
    if (auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
    if (type->kind() == c10::TypeKind::ScalarTypeType) return borrow(torch::getTHPDtype(value.toScalarType()));
    if (type->kind() == c10::TypeKind::LayoutType) return borrow(torch::getTHPLayout(value.toLayout()));
    if (type->kind() == c10::TypeKind::MemoryFormatType) {
      return borrow(torch::utils::getTHPMemoryFormat(value.toMemoryFormat()));
    }
  }
  return torch::jit::toPyObject(value);
}

inline py::list to_python(const c10::IValue* arguments, const c10::OperatorHandle& op) {
  py::list values;
  for (const c10::Argument& argument : op.schema().arguments()) values.append(to_python(*arguments++, argument));
  return values;
}

// An argument or a result as Python gives it.
inline c10::IValue from_python(py::handle value, const c10::Argument& declared) {
  return torch::jit::toIValue(value, declared.real_type(), declared.N());
}

inline c10::OperatorHandle op_of(py::handle overload) {
  const py::object schema = overload.attr("_schema");
  const auto name = schema.attr("name").cast<std::string>(), variant = schema.attr("overload_name").cast<std::string>();
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), variant.c_str());
}

// Those with which an op on the tensor would reach autograd, on this thread.
inline c10::DispatchKeySet dispatch_keys_of(const at::Tensor& tensor) {
  const auto local = c10::impl::tls_local_dispatch_key_set();
  return (tensor.key_set() | local.included_) - local.excluded_ - c10::autocast_dispatch_keyset;
}

// `at::autocast::is_autocast_enabled`, whose header includes every op.
inline bool is_autocasting(c10::DeviceType type) {
  const auto key = type == c10::kCUDA ? c10::DispatchKey::AutocastCUDA : c10::DispatchKey::AutocastCPU;
  return !c10::impl::tls_is_dispatch_key_excluded(key);
}

// By a `__torch_function__` mode or by forward AD, which have no dispatch key.
inline bool is_watched() {
  return at::impl::torch_function_mode_enabled() || torch::autograd::ForwardADLevel::try_get_by_idx(0);
}

inline bool has_saved_tensor_hooks() { return at::SavedTensorDefaultHooks::get_hooks().has_value(); }

inline c10::ScalarType scalar_type_of(py::handle dtype) {
  return reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type;
}

// A tensor on the same memory, of which autograd knows nothing.
inline at::Tensor view_of(const at::Tensor& base, c10::ScalarType dtype, c10::IntArrayRef shape,
                          c10::IntArrayRef strides, int64_t byte_offset) {
  const int64_t itemsize = c10::elementSize(dtype), start = base.storage_offset() * base.element_size() + byte_offset;
  TORCH_CHECK(start >= 0 && at::detail::computeStorageNbytes(shape, strides, itemsize, start / itemsize) <=
                                base.storage().nbytes(),
              "xpu_extension: a plan's view is out of bounds");
  auto view = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(base.storage()),
                                                       c10::DispatchKeySet(base.options().computeDispatchKey()),
                                                       c10::scalarTypeToTypeMeta(dtype));
  view.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides, start / itemsize);
  return view;
}

// The allocator behind `empty`, which would cost a second dispatch.
inline c10::Allocator* allocator_of(c10::DeviceType type) {
  return type == c10::kCUDA ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetCPUAllocator();
}

// Of the subclasses, only Parameter counts.
inline bool is_plain_tensor(py::handle value) {
  const py::handle type = py::type::handle_of(value);
  return type.ptr() == THPVariableClass || type.ptr() == ParameterClass;
}

}  // namespace xpu_extension
