// The boxed kernel registered for each op: find the call's plan, then replay it or fall back.
// It knows nothing of any op. It enters Python only to plan a new kind of call, to check one, or to call a user's
// function. This mirrors _launchers/python.py.
#pragma once

#include <optional>
#include <unordered_map>

#include "blocks.h"
#include "plan.h"
#include "screen.h"

namespace xpu_extension {

// Never destroyed, since threads may still run ops while the process exits.
inline Blocks& blocks = *new Blocks;
inline PyObject* strict_error_type = nullptr;

// The ops that a native kernel calls during a fallback stay native, and are not counted.
inline thread_local bool falling_back = false;

inline std::atomic<uint64_t> blocks_opened{0}, compilations_ended{0};

// A failure that may pass stands until the next block opens. "Compiling" stands only for a block that does not wait.
enum class Lifetime { kLasting, kUntilNextBlock, kWhileCompiling };

struct Decision {
  size_t outcome;
  std::optional<Plan> plan;
  std::optional<std::string> strict_error;
  Lifetime lifetime;
  uint64_t blocks_before, compilations_before;

  bool stands(const BlockState& block) const {
    if (lifetime == Lifetime::kLasting) return true;
    if (lifetime == Lifetime::kUntilNextBlock) return blocks_before == blocks_opened;
    return block.background && compilations_before == compilations_ended;
  }
};

enum class Means { kNothing, kPlans, kFunction };

// What Python answers: the outcome, a plan or a function's results, what strict mode raises, and a `Lifetime`.
using Answer = std::tuple<size_t, py::object, std::optional<std::string>, int>;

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

  std::shared_ptr<const Decision> decide(const BlockState& block, const Key& key, const c10::IValue* arguments) {
    {
      std::lock_guard<std::mutex> lock(mutex);
      auto found = decisions.find(key);
      if (found != decisions.end() && found->second->stands(block)) return found->second;
    }
    auto decision = ask_planner(arguments);
    std::lock_guard<std::mutex> lock(mutex);
    if (decisions.size() >= max_plans) decisions.clear();
    decisions.insert_or_assign(key, decision);
    return decision;
  }

  void forget_plans() {
    std::lock_guard<std::mutex> lock(mutex);
    decisions.clear();
  }

  std::shared_ptr<const Decision> ask_planner(const c10::IValue* arguments) {
    py::gil_scoped_acquire gil;
    const uint64_t blocks_before = blocks_opened, compilations_before = compilations_ended;
    auto [outcome, plan, strict_error, lifetime] = planner(to_python(arguments, op)).cast<Answer>();
    auto decision = std::make_shared<Decision>(Decision{outcome, std::nullopt, std::move(strict_error),
                                                        Lifetime{lifetime}, blocks_before, compilations_before});
    if (!plan.is_none()) decision->plan.emplace(device_type, plan);
    return decision;
  }
};

inline c10::IValue cloned(const c10::IValue& value) {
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
    auto decision = self.decide(*block, call.key, arguments);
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
    py::object judge = self.checker(to_python(arguments, self.op));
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
      py::list values = to_python(stack->data() + stack->size() - count, op);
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

}  // namespace xpu_extension
