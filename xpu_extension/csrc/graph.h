// The plans of one piece of a compiled graph. This mirrors `_GraphRunner` in _launchers/python.py.
#pragma once

#include <optional>
#include <unordered_map>

#include "plan.h"

namespace xpu_extension {

struct GraphRunner {
  c10::DeviceType device_type;
  Driver driver;
  size_t max_plans;

  // The GIL guards these. An entry has the planner's own note, and a plan unless it declined.
  std::unordered_map<Key, std::pair<py::object, std::shared_ptr<const Plan>>, KeyHash> entries;

  // Returns the note and the results. If the plan runs, it has emptied `inputs`.
  py::tuple run(const py::list& inputs, const py::object& planner) {
    std::vector<c10::IValue> values;
    std::vector<Role> roles;
    values.reserve(inputs.size());
    for (py::handle input : inputs) {
      const at::Tensor* tensor = plain_tensor(input);
      if (tensor && tensor->has_storage()) {
        values.emplace_back(*tensor);
      } else if (input.is_none() || PyLong_Check(input.ptr()) || PyFloat_Check(input.ptr())) {
        values.push_back(input.is_none() ? c10::IValue() : torch::jit::toIValue(input, c10::NumberType::get()));
      } else {
        return py::make_tuple(py::none(), py::none());
      }
      roles.push_back(tensor ? Role::kTensor : Role::kConstant);
    }
    const Call call(roles, values.data());
    auto found = entries.find(call.key);
    if (found == entries.end()) {
      auto [note, packed] = planner(inputs).cast<std::pair<py::object, py::object>>();
      auto plan = packed.is_none() ? nullptr : std::make_shared<const Plan>(device_type, packed);
      if (entries.size() >= max_plans) entries.clear();
      found = entries.insert_or_assign(call.key, std::pair(std::move(note), std::move(plan))).first;
    }
    const auto [note, plan] = found->second;
    if (!plan) return py::make_tuple(note, py::none());
    PyList_SetSlice(inputs.ptr(), 0, inputs.size(), nullptr);
    Plan::Results results;
    {
      py::gil_scoped_release unlocked;
      results = plan->replay(driver, call);
    }
    return py::make_tuple(note, torch::jit::toPyObject(results[0]));
  }
};

}  // namespace xpu_extension
