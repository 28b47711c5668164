// A Python function from the values of one call to the arguments of another op, asked once for each kind of call.
#pragma once

#include <mutex>
#include <optional>
#include <unordered_map>

#include "call.h"

namespace xpu_extension {

// Whether a call is on dense tensors of one device type, under no mode or transform.
struct PlainCall {
  c10::DispatchKey backend, autograd;
  c10::DispatchKeySet allowed;

  explicit PlainCall(c10::DeviceType type)
      : backend(type == c10::kCUDA ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU),
        autograd(type == c10::kCUDA ? c10::DispatchKey::AutogradCUDA : c10::DispatchKey::AutogradCPU),
        allowed({backend, autograd, c10::DispatchKey::ADInplaceOrView, c10::DispatchKey::BackendSelect}) {}

  bool operator()(c10::DispatchKeySet keys, c10::ArrayRef<c10::IValue> values) const {
    if (keys.raw_repr() & ~allowed.raw_repr()) return false;
    for (const c10::IValue& value : values) {
      if (value.isTensor() && !is_absent(value) && value.toTensor()._fw_grad(0).defined()) return false;
    }
    return true;
  }
};

inline bool requires_grad(const c10::IValue& value) { return value.isTensor() && value.toTensor().requires_grad(); }

class Binding {
 public:
  // `function` takes the arguments of `source` and a list of further tensors. It returns those of `target` from number
  // `first` on, or None.
  Binding(c10::OperatorHandle source, c10::OperatorHandle target, size_t first, py::object function)
      : source_(source), target_(target), first_(first), function_(std::move(function)) {
    for (const c10::Argument& argument : source.schema().arguments()) {
      const bool is_tensor = argument.type()->isSubtypeOf(*c10::OptionalType::ofTensor());
      roles_.push_back(is_tensor ? Role::kTensor : Role::kConstant);
    }
  }

  // `values` are the source's arguments, then the further tensors, whose metadata follows from those.
  bool bind(c10::ArrayRef<c10::IValue> values, c10::DeviceType type, torch::jit::Stack& bound) {
    Call call(roles_, values.data());
    int64_t state = c10::GradMode::is_enabled() * 2 + is_autocasting(type);
    for (size_t i = 0; i < roles_.size(); i++) state = state * 2 + requires_grad(values[i]);
    call.key.push_back(state);
    {
      std::lock_guard<std::mutex> lock(mutex_);
      if (auto found = forms_.find(call.key); found != forms_.end()) {
        if (!found->second) return false;
        for (const Item& item : *found->second) bound.push_back(item.source < 0 ? item.constant : values[item.source]);
        return true;
      }
    }
    const size_t start = bound.size();
    const bool is_bound = ask(values, bound);
    Form form = is_bound ? form_of(c10::ArrayRef(bound).slice(start), values) : std::nullopt;
    if (form || !is_bound) {
      std::lock_guard<std::mutex> lock(mutex_);
      if (forms_.size() >= kMaxForms) forms_.clear();
      forms_.insert_or_assign(call.key, std::move(form));
    }
    return is_bound;
  }

 private:
  struct Item {
    int64_t source;  // -1 for a constant
    c10::IValue constant;
  };
  using Form = std::optional<std::vector<Item>>;
  static constexpr size_t kMaxForms = 4096;

  bool ask(c10::ArrayRef<c10::IValue> values, torch::jit::Stack& bound) {
    py::gil_scoped_acquire gil;
    py::list further;
    for (const c10::IValue& value : values.slice(roles_.size())) further.append(torch::jit::toPyObject(value));
    py::object answer = function_(to_python(values.data(), source_), further);
    if (answer.is_none()) return false;
    const auto& arguments = target_.schema().arguments();
    for (size_t i = first_; i < arguments.size(); i++) {
      bound.push_back(from_python(py::object(answer[py::int_(i - first_)]), arguments[i]));
    }
    return true;
  }

  // There is none if the function made a new tensor, or if one that it chose was given twice.
  static Form form_of(c10::ArrayRef<c10::IValue> bound, c10::ArrayRef<c10::IValue> values) {
    std::vector<Item> items;
    for (const c10::IValue& value : bound) {
      if (!value.isTensor()) {
        items.push_back({-1, value});
        continue;
      }
      auto is_it = [&](const c10::IValue& one) { return one.isTensor() && one.toTensor().is_same(value.toTensor()); };
      if (std::count_if(values.begin(), values.end(), is_it) != 1) return std::nullopt;
      items.push_back({std::find_if(values.begin(), values.end(), is_it) - values.begin(), {}});
    }
    return items;
  }

  c10::OperatorHandle source_, target_;
  size_t first_;
  py::object function_;
  std::vector<Role> roles_;
  std::mutex mutex_;  // never held while waiting for the GIL
  std::unordered_map<Key, Form, KeyHash> forms_;
};

}  // namespace xpu_extension
