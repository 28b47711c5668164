// The memory of one replay, and the values that a plan passes to ops and returns.
#pragma once

#include "call.h"

namespace xpu_extension {

// Reads a list or a tuple, at a fraction of the cost of pybind11's general cast.
inline std::vector<int64_t> ints(py::handle sequence) {
  TORCH_CHECK(PyList_Check(sequence.ptr()) || PyTuple_Check(sequence.ptr()), "xpu_extension: a malformed plan");
  std::vector<int64_t> values(PySequence_Fast_GET_SIZE(sequence.ptr()));
  PyObject** items = PySequence_Fast_ITEMS(sequence.ptr());
  for (size_t i = 0; i < values.size(); i++) values[i] = PyLong_AsLongLong(items[i]);
  if (PyErr_Occurred()) throw py::error_already_set();
  return values;
}

// What each slot holds: first the inputs, then the buffers that are alive.
struct Slots {
  c10::ArrayRef<const c10::IValue*> inputs;
  c10::SmallVector<at::Tensor, 6> tensors;
  c10::SmallVector<c10::DataPtr, 6> scratch;  // for a buffer that only kernels see

  Slots(c10::ArrayRef<const c10::IValue*> inputs, size_t buffers) : inputs(inputs) {
    tensors.resize(buffers);
    scratch.resize(buffers);
  }

  const at::Tensor& tensor(size_t slot) const {
    return slot < inputs.size() ? inputs[slot]->toTensor() : tensors[slot - inputs.size()];
  }

  int64_t address(size_t slot) const {
    const at::Tensor& held = tensor(slot);
    return bits_of(held.defined() ? held.const_data_ptr() : scratch[slot - inputs.size()].get());
  }

  // An input is freed only by a plan that owns it.
  void free(size_t slot) {
    if (slot < inputs.size()) {
      *const_cast<c10::IValue*>(inputs[slot]) = c10::IValue();
      return;
    }
    tensors[slot - inputs.size()].reset();
    scratch[slot - inputs.size()].clear();
  }
};

struct Value {
  enum class Form { kConstant, kWhole, kView, kScalar, kList };

  Form form;
  size_t slot = 0;
  c10::IValue constant;
  c10::TypePtr type;  // that a scalar is passed as, or of a list's items
  std::vector<int64_t> shape, strides;
  c10::ScalarType dtype{};
  int64_t byte_offset = 0;
  std::vector<Value> items;

  // A schema has two types for each argument: `declared` says ScalarType or SymInt where `boxed` says int.
  Value(const py::tuple& packed, const c10::TypePtr& boxed, const c10::TypePtr& declared,
        std::optional<int32_t> length = std::nullopt)
      : form(static_cast<Form>(packed[0].cast<int>())) {
    if (form == Form::kConstant) {
      constant = constant_of(packed[1], declared, length);
    } else if (form == Form::kList) {
      type = required(boxed)->expectRef<c10::ListType>().getElementType();
      for (py::handle item : packed[1]) items.emplace_back(item.cast<py::tuple>(), type, type);
    } else {
      slot = packed[1].cast<size_t>();
      if (form == Form::kScalar) type = required(boxed);
      if (form != Form::kView) return;
      shape = ints(packed[2]);
      strides = ints(packed[3]);
      dtype = scalar_type_of(packed[4]);
      byte_offset = packed[5].cast<int64_t>();
    }
  }

  c10::IValue in(const Slots& slots) const {
    if (form == Form::kWhole) return slots.tensor(slot);
    if (form == Form::kView) return view_of(slots.tensor(slot), dtype, shape, strides, byte_offset);
    if (form == Form::kScalar) return scalar_as(*slots.inputs[slot], type->kind());
    if (form == Form::kConstant) return constant;
    c10::impl::GenericList list(type);
    list.reserve(items.size());
    for (const Value& item : items) list.push_back(item.in(slots));
    return list;
  }

 private:
  static c10::TypePtr required(const c10::TypePtr& type) {
    auto optional = type->cast<c10::OptionalType>();
    return optional ? optional->getElementType() : type;
  }

  static c10::IValue constant_of(const py::object& value, const c10::TypePtr& type, std::optional<int32_t> length) {
    const bool is_number = PyLong_Check(value.ptr()) || PyFloat_Check(value.ptr()) || PyComplex_Check(value.ptr());
    if (!is_number || required(type)->kind() != c10::TypeKind::TensorType) {
      return torch::jit::toIValue(value, type, length);
    }
    return scalar_as(torch::jit::toIValue(value, c10::NumberType::get(), std::nullopt), c10::TypeKind::TensorType);
  }

  // `value` is a number or a 0-d host tensor.
  static c10::IValue scalar_as(const c10::IValue& value, c10::TypeKind kind) {
    if (kind == c10::TypeKind::TensorType) {
      return value.isTensor() ? value.toTensor() : at::native::wrapped_scalar_tensor(value.toScalar());
    }
    c10::Scalar number = value.isTensor() ? value.toTensor().item() : value.toScalar();
    if (kind == c10::TypeKind::FloatType) return number.toDouble();
    if (kind == c10::TypeKind::IntType) return number.toLong();
    if (kind == c10::TypeKind::BoolType) return number.toBool();
    return number;
  }
};

}  // namespace xpu_extension
