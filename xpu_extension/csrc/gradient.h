// The autograd node of any op of our own, which follows a `Gradient` of _launchers/gradients.py.
// It enters Python only for a new kind of call, and for a backward pass that is itself differentiated or batched.
#pragma once

#include "binding.h"

namespace xpu_extension {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct Gradient {
  c10::OperatorHandle forward, backward;
  c10::DeviceType device_type;
  size_t differentiable;
  std::vector<size_t> kept;
  py::object differentiate;
  Binding binding;
  PlainCall is_plain;

  Gradient(c10::OperatorHandle forward, c10::OperatorHandle backward, c10::DeviceType device_type,
           size_t differentiable, std::vector<size_t> kept, py::object save, py::object differentiate)
      : forward(forward),
        backward(backward),
        device_type(device_type),
        differentiable(differentiable),
        kept(std::move(kept)),
        differentiate(std::move(differentiate)),
        binding(forward, backward, 1, std::move(save)),
        is_plain(device_type) {}

  // `stack` has the first gradient, what was saved and what was kept. It gets the results.
  void run_backward(const variable_list& grads, torch::jit::Stack& stack) const {
    const size_t count = backward.schema().arguments().size();
    bool is_first_alone = grads[0].defined();
    for (size_t i = 1; i < grads.size(); i++) is_first_alone &= !grads[i].defined();
    if (is_first_alone && !c10::GradMode::is_enabled() && is_plain(dispatch_keys_of(grads[0]), stack[0])) {
      at::AutoDispatchBelowAutograd below;
      stack.resize(count);
      return backward.callBoxed(stack);
    }
    py::gil_scoped_acquire gil;
    py::list given, others;
    for (const at::Tensor& grad : grads) given.append(torch::jit::toPyObject(grad));
    for (size_t i = count; i < stack.size(); i++) others.append(torch::jit::toPyObject(stack[i]));
    py::object found = differentiate(given, to_python(stack.data(), backward)[py::slice(1, count, 1)], others);
    stack.clear();
    for (py::handle one : found) stack.emplace_back(one.is_none() ? at::Tensor() : one.cast<at::Tensor>());
  }
};

struct Backward : torch::autograd::Function<Backward> {
  struct Record {
    const Gradient& gradient;
    c10::ArrayRef<c10::IValue> inputs, results, saved;
  };
  // A node's main entry is a list of these, then what was saved with None for each tensor. What is kept has entries of
  // its own, since compiled autograd finds no tensor in a list.
  enum : size_t { kGradient, kTensorPositions, kValues };
  static constexpr const char* kEntry = "call";

  static variable_list forward(AutogradContext* context, at::TensorList, const Record& record) {
    int64_t positions = 0;
    for (size_t i = 0; i < record.inputs.size(); i++) {
      positions |= int64_t{record.inputs[i].isTensor() && !is_absent(record.inputs[i])} << i;
    }
    c10::impl::GenericList data(c10::AnyType::get());
    data.reserve(kValues + record.saved.size());
    data.push_back(bits_of(&record.gradient));
    data.push_back(positions);
    variable_list tensors, results;
    tensors.reserve(record.saved.size());
    for (const c10::IValue& value : record.saved) {
      tensors.push_back(value.isTensor() ? value.toTensor() : at::Tensor());
      data.push_back(value.isTensor() ? c10::IValue() : value);
    }
    context->saved_data[kEntry] = std::move(data);
    for (size_t position : record.gradient.kept)
      context->saved_data[std::to_string(position)] = record.inputs[position];
    context->save_for_backward(std::move(tensors));
    context->set_materialize_grads(false);
    for (size_t i = 0; i < record.gradient.differentiable; i++) results.push_back(record.results[i].toTensor());
    return results;
  }

  static variable_list backward(AutogradContext* context, variable_list grads) {
    const c10::ArrayRef<c10::IValue> data = context->saved_data[kEntry].toListRef();
    const variable_list tensors = context->get_saved_variables();
    torch::jit::Stack stack;
    stack.reserve(data.size());
    stack.emplace_back(grads[0]);
    for (size_t i = 0; kValues + i < data.size(); i++) {
      stack.push_back(tensors[i].defined() ? tensors[i] : data[kValues + i]);
    }
    const auto& gradient = *reinterpret_cast<const Gradient*>(data[kGradient].toInt());
    for (size_t position : gradient.kept) stack.push_back(context->saved_data[std::to_string(position)]);
    gradient.run_backward(grads, stack);
    variable_list found;
    for (int64_t positions = data[kTensorPositions].toInt(), i = 0; positions >> i; i++) {
      if (!(positions >> i & 1)) continue;
      const bool is_given = static_cast<size_t>(i) < stack.size() && context->needs_input_grad(found.size());
      found.push_back(is_given ? stack[i].toTensor() : at::Tensor());
    }
    found.emplace_back();  // for the record
    return found;
  }
};

struct GradientKernel final : c10::OperatorKernel {
  Gradient& self;
  c10::KernelFunction general;  // the one from Python, which is right under any mode or transform

  GradientKernel(Gradient& self, c10::KernelFunction general) : self(self), general(std::move(general)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const size_t count = op.schema().arguments().size(), start = stack->size() - count;
    const c10::ArrayRef<c10::IValue> inputs = torch::jit::last(*stack, count);
    if (!self.is_plain(keys, inputs)) return general.callBoxed(op, keys, stack);
    const bool trains = c10::GradMode::is_enabled() && std::any_of(inputs.begin(), inputs.end(), requires_grad);
    c10::SmallVector<c10::IValue, 16> values;
    if (trains) values.append(inputs.begin(), inputs.end());
    {
      at::AutoDispatchBelowAutograd below;
      op.redispatchBoxed(c10::DispatchKeySet(self.is_plain.backend), stack);
    }
    if (!trains) return;
    values.append(stack->begin() + start, stack->end());
    const c10::ArrayRef<c10::IValue> all(values);
    torch::jit::Stack saved;
    saved.reserve(16);
    self.binding.bind(all, self.device_type, saved);
    c10::SmallVector<at::Tensor, 8> tensors;
    for (const c10::IValue& value : all.slice(0, count)) {
      if (value.isTensor() && !is_absent(value)) tensors.push_back(value.toTensor());
    }
    const Backward::Record record{self, all.slice(0, count), all.slice(count), saved};
    variable_list results = Backward::apply(at::TensorList(tensors), record);
    std::move(results.begin(), results.end(), stack->begin() + start);
  }
};

}  // namespace xpu_extension
