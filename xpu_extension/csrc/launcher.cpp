// The module that _launchers/cpp.py drives.
#include "eager.h"
#include "graph.h"
#include "installation.h"

namespace xpu_extension {
namespace {

// Never deleted, because a registration or an autograd node may outlive the Python object.
template <typename T>
using Lasting = py::class_<T, std::unique_ptr<T, py::nodelete>>;

using Addresses = std::array<uintptr_t, 5>;

Driver driver_at(const Addresses& functions) {
  Driver driver;
  static_assert(sizeof driver == sizeof functions);
  std::memcpy(&driver, functions.data(), sizeof driver);
  return driver;
}

py::tuple run_graph(GraphRunner& runner, const py::list& inputs, const py::object& planner) {
  return runner.run(inputs, planner);
}

py::object call_forward(const Gradient& gradient, const py::tuple& values) {
  return call_plainly(gradient.forward, values);
}

PyMethodDef fast_functions[] = {{"plain_context", plain_context, METH_O, nullptr}, {}};

Py_ssize_t offset_of(py::handle slot) { return reinterpret_cast<PyMemberDescrObject*>(slot.ptr())->d_member->offset; }

}  // namespace

PYBIND11_MODULE(xpu_extension_launcher, module) {
  PyModule_AddFunctions(module.ptr(), fast_functions);
  module.attr("MAX_OUTCOMES") = kMaxOutcomes;
  module.attr("UNCOUNTED") = kUncounted;
  py::class_<Installed>(module, "Installed", py::module_local())
      .def(py::init<const std::vector<Override*>&, const std::vector<Gradient*>&, const std::vector<Shortcut*>&,
                    const std::vector<c10::SafeKernelFunction*>&>())
      .def("destroy", [](Installed& self) { self.handles.clear(); });
  module.def("connect", [](std::string thread_state_key, py::handle closed, py::handle state, py::object strict_error) {
    blocks.thread_state_key = std::move(thread_state_key);
    blocks.closed_offset = offset_of(closed);
    blocks.state_offset = offset_of(state);
    strict_error_type = strict_error.release().ptr();
  });
  module.def("new_block",
             [](const std::vector<size_t>& hits, bool inverted, bool strict, bool checks, bool background) {
               blocks_opened++;
               auto block = std::make_shared<BlockState>();
               for (size_t hit : hits) block->serves.set(hit);
               if (inverted) block->serves.flip();
               block->strict = strict;
               block->checks = checks;
               block->background = background;
               return py::capsule(new SharedBlock(block), [](void* held) { delete static_cast<SharedBlock*>(held); });
             });
  module.def("note_compilation", [] { compilations_ended++; });
  module.def("counts", [](py::handle state, size_t outcomes) {
    SharedBlock block = state_in(state.ptr());
    std::vector<std::pair<size_t, int64_t>> counts;
    for (size_t outcome = 0; outcome < outcomes; outcome++) {
      if (int64_t count = block->counts[outcome]) counts.emplace_back(outcome, count);
    }
    return counts;
  });
  module.def("set_default", [](py::handle state) { blocks.set_default(state_in(state.ptr())); });

  py::class_<GraphRunner>(module, "GraphRunner", py::module_local())
      .def(py::init([](const std::string& device_type, const Addresses& functions, size_t max_plans) {
        return new GraphRunner{c10::Device(device_type).type(), driver_at(functions), max_plans};
      }))
      .def("run", torch::wrap_pybind_function(run_graph));

  Lasting<Shortcut>(module, "Shortcut", py::module_local())
      .def(py::init([](py::handle composite, const Override& ours, py::object arguments, py::object is_valid) {
        return new Shortcut(op_of(composite), ours, std::move(arguments), std::move(is_valid));
      }));
  Lasting<Gradient>(module, "Gradient", py::module_local())
      .def(py::init([](const Override& forward, py::handle backward, size_t differentiable, std::vector<size_t> kept,
                       py::object save, py::object differentiate) {
        return new Gradient(forward.op, op_of(backward), forward.device_type, differentiable, std::move(kept),
                            std::move(save), std::move(differentiate));
      }))
      .def("call", torch::wrap_pybind_function(call_forward));
  Lasting<Override>(module, "Override", py::module_local())
      .def(py::init([](py::handle overload, const std::string& device_type, const Addresses& functions,
                       size_t arguments, std::array<size_t, 5> outcomes, size_t max_plans, py::handle without_block) {
        return new Override{op_of(overload),
                            c10::Device(device_type).type(),
                            driver_at(functions),
                            std::vector<Role>(arguments),
                            {outcomes[0], outcomes[1], outcomes[2], outcomes[3], outcomes[4]},
                            max_plans,
                            state_in(without_block.ptr())};
      }))
      .def("follow",
           [](Override& self, int means, const std::vector<int>& roles, py::object planner, py::object checker,
              std::optional<py::tuple> screen) {
             if (screen) self.screen = Screen(*screen);
             self.screened = screen.has_value();
             for (size_t i = 0; i < roles.size(); i++) self.roles.at(i) = static_cast<Role>(roles[i]);
             self.planner = std::move(planner);
             self.checker = std::move(checker);
             self.forget_plans();
             self.means = static_cast<Means>(means);
           })
      .def("plan_count",
           [](Override& self) {
             std::lock_guard<std::mutex> lock(self.mutex);
             return self.decisions.size();
           })
      .def("forget_plans", &Override::forget_plans);
}

}  // namespace xpu_extension
