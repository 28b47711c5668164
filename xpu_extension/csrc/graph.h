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

  static py::tuple not_plain() { return py::make_tuple(py::none(), py::none()); }

  // Returns the note and the results. If the plan runs, it has emptied `inputs`.
  py::tuple run(const py::list& inputs, const py::object& planner) {
    std::vector<c10::IValue> values;
    std::vector<Role> roles;
    values.reserve(inputs.size());
    for (py::handle input : inputs) {
      if (is_plain_tensor(input)) {
        if (!values.emplace_back(input.cast<at::Tensor>()).toTensor().has_storage()) return not_plain();
      } else if (PyLong_Check(input.ptr()) || PyFloat_Check(input.ptr())) {
        values.push_back(torch::jit::toIValue(input, c10::NumberType::get(), std::nullopt));
      } else if (input.is_none()) {
        values.emplace_back();
      } else {
        return not_plain();
      }
      roles.push_back(values.back().isTensor() ? Role::kTensor : Role::kConstant);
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
