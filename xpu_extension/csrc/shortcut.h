// The kernel of a composite op that has a shortcut. This mirrors `Shortcut.install` in _launchers/shortcuts.py.
#pragma once

#include "binding.h"
#include "override.h"

namespace xpu_extension {

struct Shortcut {
  c10::OperatorHandle composite;
  const Override& ours;
  py::object is_valid;  // asked at each call, or None
  Binding binding;
  PlainCall is_plain;

  Shortcut(c10::OperatorHandle composite, const Override& ours, py::object arguments, py::object is_valid)
      : composite(composite),
        ours(ours),
        is_valid(std::move(is_valid)),
        binding(composite, ours.op, 0, std::move(arguments)),
        is_plain(ours.device_type) {}

  bool bind(c10::DispatchKeySet keys, c10::ArrayRef<c10::IValue> values, torch::jit::Stack& bound) {
    if (!Py_IsInitialized()) return false;
    const SharedBlock block = blocks.current();
    // Checkpointing expects a rerun, in a block or not, to save the same tensors.
    if (!block || !block->serves[ours.outcomes.hit] || !is_plain(keys, values) || has_saved_tensor_hooks())
      return false;
    if (!binding.bind(values, ours.device_type, bound)) return false;
    if (is_valid.is_none()) return true;
    py::gil_scoped_acquire gil;
    return is_valid(to_python(bound.data(), ours.op)).cast<bool>();
  }
};

struct ShortcutKernel final : c10::OperatorKernel {
  Shortcut& self;

  explicit ShortcutKernel(Shortcut& self) : self(self) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const size_t count = op.schema().arguments().size();
    torch::jit::Stack bound;
    bound.reserve(self.ours.roles.size());
    if (!self.bind(keys, torch::jit::last(*stack, count), bound)) {
      return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
    }
    self.ours.op.callBoxed(bound);
    torch::jit::drop(*stack, count);
    stack->push_back(std::move(bound[0]));
  }
};

}  // namespace xpu_extension
