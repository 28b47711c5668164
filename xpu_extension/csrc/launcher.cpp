// The module that _launchers/cpp.py drives.
#include "graph.h"
#include "override.h"

namespace xpu_extension {
namespace {

struct Installed {
  std::vector<c10::RegistrationHandleRAII> handles;
};

// A `torch::Library` would parse each op's name again, whenever an outermost block opens.
std::unique_ptr<Installed> install(const std::vector<Override*>& overrides) {
  // The dispatcher warns that a kernel is being overridden, which is the point.
  struct Silence : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  c10::WarningUtils::WarningHandlerGuard guard(&silence);
  auto installed = std::make_unique<Installed>();
  for (Override* self : overrides) {
    auto key = self->device_type == c10::kCUDA ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
    auto kernel = std::make_unique<Kernel>(*self, installed_kernel(self->op, key));
    installed->handles.push_back(c10::Dispatcher::singleton().registerImpl(
        self->op.operator_name(), key, c10::KernelFunction::makeFromBoxedFunctor(std::move(kernel)), std::nullopt,
        nullptr, "xpu_extension"));
  }
  return installed;
}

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

Py_ssize_t offset_of(py::handle slot) { return reinterpret_cast<PyMemberDescrObject*>(slot.ptr())->d_member->offset; }

}  // namespace

PYBIND11_MODULE(xpu_extension_launcher, module) {
  module.attr("MAX_OUTCOMES") = kMaxOutcomes;
  module.attr("UNCOUNTED") = kUncounted;
  py::class_<Installed>(module, "Installed", py::module_local()).def("destroy", [](Installed& self) {
    self.handles.clear();
  });
  module.def("install", &install);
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

  // Never deleted, because a registration may outlive the Python object.
  py::class_<Override, std::unique_ptr<Override, py::nodelete>>(module, "Override", py::module_local())
      .def(py::init([](const std::string& name, const std::string& overload, const std::string& device_type,
                       const Addresses& functions, size_t arguments, std::array<size_t, 5> outcomes, size_t max_plans,
                       py::handle without_block) {
        auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str());
        return new Override{op,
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
