// The boxed kernel registered for each op: find the call's plan, then replay it or fall back.
// It knows nothing of any op. It enters Python only to plan a new kind of call, to check one, or to call a user's
// function. This mirrors _launchers/python.py.
#include <optional>
#include <unordered_map>

#include "blocks.h"
#include "graph.h"
#include "screen.h"

namespace xpu_extension {
namespace {

// Never destroyed, since threads may still run ops while the process exits.
Blocks& blocks = *new Blocks;
PyObject* strict_error_type = nullptr;

// The ops that a native kernel calls during a fallback stay native, and are not counted.
thread_local bool falling_back = false;

std::atomic<uint64_t> blocks_opened{0};

struct Decision {
  size_t outcome;
  std::optional<Plan> plan;
  std::optional<std::string> strict_error;
  bool transient;  // a failure that may pass, which stands until the next block opens
  uint64_t made_at = blocks_opened;

  bool stands() const { return !transient || made_at == blocks_opened; }
};

enum class Means { kNothing, kPlans, kFunction };

// What Python answers: the outcome, a plan or a function's results, what strict mode raises, and `transient`.
using Answer = std::tuple<size_t, py::object, std::optional<std::string>, bool>;

struct Outcomes {
  size_t hit, out_of_range, overlap, deterministic, out_of_memory;
};

struct Override {
  c10::OperatorHandle op;
  c10::DeviceType device_type;
  Driver driver;
  std::vector<Role> roles;
  Outcomes outcomes;
  size_t max_plans;
  SharedBlock without_block;  // serves an op of our own where no block does
  std::atomic<Means> means{Means::kNothing};
  std::atomic<bool> screened{false};
  Screen screen;
  py::object planner, checker;  // the planner may be a function's caller instead

  // Held for a lookup or an insertion only, and never while waiting for the GIL.
  std::mutex mutex;
  std::unordered_map<Key, std::shared_ptr<const Decision>, KeyHash> decisions;

  std::shared_ptr<const Decision> decide(const Key& key, const c10::IValue* arguments) {
    {
      std::lock_guard<std::mutex> lock(mutex);
      auto found = decisions.find(key);
      if (found != decisions.end() && found->second->stands()) return found->second;
    }
    auto decision = ask_planner(arguments);
    std::lock_guard<std::mutex> lock(mutex);
    if (decisions.size() >= max_plans) decisions.clear();
    decisions.insert_or_assign(key, decision);
    return decision;
  }

  py::list values_of(const c10::IValue* arguments) const {
    py::list values;
    for (size_t i = 0; i < roles.size(); i++) values.append(to_python(arguments[i], op.schema().arguments()[i]));
    return values;
  }

  void forget_plans() {
    std::lock_guard<std::mutex> lock(mutex);
    decisions.clear();
  }

  std::shared_ptr<const Decision> ask_planner(const c10::IValue* arguments) {
    py::gil_scoped_acquire gil;
    auto [outcome, plan, strict_error, transient] = planner(values_of(arguments)).cast<Answer>();
    auto decision = std::make_shared<Decision>(Decision{outcome, std::nullopt, std::move(strict_error), transient});
    if (!plan.is_none()) decision->plan.emplace(device_type, plan);
    return decision;
  }
};

c10::IValue cloned(const c10::IValue& value) {
  if (value.isList()) {
    c10::impl::GenericList list(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) list.push_back(cloned(item));
    return list;
  }
  if (!value.isTensor() || is_absent(value) || value.toTensor().unsafeGetTensorImpl()->is_wrapped_number()) {
    return value;
  }
  return value.toTensor().clone();
}

struct Kernel final : c10::OperatorKernel {
  Override& self;
  c10::KernelFunction native;

  Kernel(Override& self, c10::KernelFunction native) : self(self), native(std::move(native)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const size_t count = self.roles.size();
    const c10::IValue* arguments = stack->data() + stack->size() - count;
    const bool screened = self.screened;
    if (screened && !self.screen.admits(arguments)) return native.callBoxed(op, keys, stack);
    SharedBlock block;
    if (!falling_back && Py_IsInitialized() && !(block = blocks.current())) block = self.without_block;
    if (!block || self.means == Means::kNothing) return native.callBoxed(op, keys, stack);
    if (!block->serves[self.outcomes.hit]) {
      return screened ? native.callBoxed(op, keys, stack) : fall_back(op, keys, stack);
    }
    if (self.means == Means::kFunction) return call_function(*block, op, keys, stack);

    Call call(self.roles, arguments);
    auto decision = self.decide(call.key, arguments);
    const size_t outcome = decision->plan ? serve(*block, *decision->plan, call, stack) : decision->outcome;
    if (outcome == self.outcomes.hit) return block->count(outcome);
    refuse(*block, outcome, decision->strict_error, op, keys, stack);
  }

  // Returns the outcome. After a hit, the results have taken the place of the arguments.
  size_t serve(const BlockState& block, const Plan& plan, const Call& call, torch::jit::Stack* stack) {
    if (plan.atomics && at::globalContext().deterministicAlgorithms()) return self.outcomes.deterministic;
    if (!plan.in_range(call)) return self.outcomes.out_of_range;
    if (!plan.is_apart(call)) return self.outcomes.overlap;
    const size_t count = self.roles.size();
    try {
      std::optional<FallingBack> scope;
      if (plan.calls_ops) scope.emplace();
      Plan::Results results =
          block.checks ? checked(plan, call, stack->data() + stack->size() - count) : plan.replay(self.driver, call);
      torch::jit::drop(*stack, count);
      for (c10::IValue& result : results) stack->push_back(std::move(result));
      return self.outcomes.hit;
    } catch (const c10::OutOfMemoryError&) {
      if (!plan.needs_spare_memory) throw;
      return self.outcomes.out_of_memory;
    }
  }

  Plan::Results checked(const Plan& plan, const Call& call, const c10::IValue* arguments) {
    FallingBack scope;
    py::gil_scoped_acquire gil;
    py::object judge = self.checker(self.values_of(arguments));
    Plan::Results results = plan.replay(self.driver, call);
    py::list objects;
    for (const c10::IValue& result : results) objects.append(torch::jit::toPyObject(result));
    if (!judge.is_none()) judge(results.empty() ? py::object(py::none()) : objects);
    return results;
  }

  void call_function(BlockState& block, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                     torch::jit::Stack* stack) {
    const size_t count = self.roles.size();
    size_t outcome;
    std::optional<std::string> strict_error;
    torch::jit::Stack results;
    {
      FallingBack scope;
      py::gil_scoped_acquire gil;
      py::object returned;
      py::list values = self.values_of(stack->data() + stack->size() - count);
      std::tie(outcome, returned, strict_error, std::ignore) = self.planner(values).cast<Answer>();
      const auto& returns = op.schema().returns();
      for (size_t i = 0; outcome == self.outcomes.hit && i < returns.size(); i++) {
        results.push_back(from_python(returns.size() == 1 ? returned : py::object(returned[py::int_(i)]), returns[i]));
      }
    }
    if (outcome != self.outcomes.hit) return refuse(block, outcome, strict_error, op, keys, stack);
    torch::jit::drop(*stack, count);
    for (c10::IValue& result : results) stack->push_back(std::move(result));
    block.count(outcome);
  }

  void refuse(BlockState& block, size_t outcome, const std::optional<std::string>& strict_error,
              const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    if (outcome == kUncounted) return native.callBoxed(op, keys, stack);
    block.count(outcome);
    if (block.strict && strict_error)
      raise_strict(op, keys, torch::jit::last(*stack, self.roles.size()), *strict_error);
    fall_back(op, keys, stack);
  }

  void fall_back(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    FallingBack scope;
    native.callBoxed(op, keys, stack);
  }

  struct FallingBack {
    bool& flag = falling_back;
    FallingBack() { flag = true; }
    ~FallingBack() { flag = false; }
  };

  // An invalid call gets PyTorch's own error. Copies keep a valid one from changing its inputs.
  [[noreturn]] void raise_strict(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                 c10::ArrayRef<c10::IValue> arguments, const std::string& message) {
    FallingBack scope;
    torch::jit::Stack copies = arguments.vec();
    for (c10::IValue& value : copies) value = cloned(value);
    native.callBoxed(op, keys, &copies);
    py::gil_scoped_acquire gil;
    PyErr_SetString(strict_error_type, message.c_str());
    throw py::error_already_set();
  }
};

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
  module.def("new_block", [](const std::vector<size_t>& hits, bool inverted, bool strict, bool checks) {
    blocks_opened++;
    auto block = std::make_shared<BlockState>();
    for (size_t hit : hits) block->serves.set(hit);
    if (inverted) block->serves.flip();
    block->strict = strict;
    block->checks = checks;
    return py::capsule(new SharedBlock(block), [](void* held) { delete static_cast<SharedBlock*>(held); });
  });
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
