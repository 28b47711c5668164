// A plan as plain data, and its replay. `pack` in _launchers/packing.py writes the tuples that are read here.
#pragma once

#include <variant>

#include "values.h"

namespace xpu_extension {

// The few driver functions in use, as addresses from Python, so that building needs no CUDA toolkit.
struct Driver {
  int (*launch)(void* function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned, unsigned,
                unsigned shared_bytes, void* stream, void** parameters, void**);
  int (*current_stream)(int32_t device, void** stream);
  int (*get_context)(void** context);
  int (*set_context)(void* context);
  int (*error_string)(int error, const char** text);

  void check(int error) const {
    if (error == 0) return;
    const char* text = nullptr;
    error_string(error, &text);
    TORCH_CHECK(false, "xpu_extension: a kernel launch failed with CUDA error ", error, ": ", text ? text : "unknown");
  }
};

enum class Source { kNumber, kPointer, kInt64, kFloat32, kFloat64 };

struct Plan {
  struct Buffer {
    std::vector<int64_t> shape, strides;
    c10::ScalarType dtype;
    size_t scratch_bytes;  // 0 if it has to be a tensor
  };
  struct Launch {
    uintptr_t function;
    std::array<unsigned, 3> grid;
    unsigned threads, shared_bytes;
    std::vector<int64_t> arguments;  // source, slot, and a number's bits or a pointer's offset
  };
  struct OpCall {
    c10::OperatorHandle op;
    std::vector<Value> arguments;
    std::vector<int64_t> results;  // slots; -1 is a result to drop
  };
  struct Step {
    std::vector<int64_t> allocated, freed;  // slots, before the action and after it
    std::variant<Launch, OpCall> action;
  };
  struct Apart {
    int64_t written, other, low, high, may_coincide, period, gap_low, gap_high;
  };

  c10::Device device;
  uintptr_t context;
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  std::vector<int64_t> untouched, written;  // slots
  std::vector<Value> results;
  std::vector<std::tuple<size_t, double, double, bool>> ranges;
  std::vector<Apart> apart;
  bool atomics, needs_spare_memory, calls_ops = false;

  Plan(c10::DeviceType type, const py::tuple& packed)
      : device(type, packed[0].cast<int>()), context(packed[1].cast<uintptr_t>()) {
    for (py::handle item : packed[2]) {
      auto [shape, strides, dtype, bytes] = item.cast<std::tuple<py::handle, py::handle, py::handle, size_t>>();
      buffers.push_back({ints(shape), ints(strides), scalar_type_of(dtype), bytes});
    }
    for (py::handle item : packed[3]) {
      auto [allocated, freed, launch, call] = item.cast<std::array<py::handle, 4>>();
      calls_ops |= launch.is_none();
      if (launch.is_none()) {
        steps.push_back({ints(allocated), ints(freed), read_call(call)});
      } else {
        steps.push_back({ints(allocated), ints(freed), read_launch(launch)});
      }
    }
    untouched = ints(packed[4]);
    for (py::handle item : packed[5]) {
      results.emplace_back(item.cast<py::tuple>(), c10::ListType::ofTensors(), c10::TensorType::get());
    }
    written = ints(packed[6]);
    ranges = packed[7].cast<decltype(ranges)>();
    atomics = packed[9].cast<bool>();
    needs_spare_memory = packed[10].cast<bool>();
    for (auto& g : packed[8].cast<std::vector<std::array<int64_t, 8>>>()) {
      apart.push_back({g[0], g[1], g[2], g[3], g[4], g[5], g[6], g[7]});
    }
  }

  bool in_range(const Call& call) const {
    for (auto [slot, low, high, finite] : ranges) {
      double value = call.magnitude(slot);
      if (!(low <= value && value <= high) && (finite || std::isfinite(value))) return false;
    }
    return true;
  }

  bool is_apart(const Call& call) const {
    // A copy-on-write tensor gets memory of its own here.
    for (int64_t slot : written) call.inputs[slot]->toTensor().mutable_data_ptr();
    for (const Apart& guard : apart) {
      int64_t distance = address(call, guard.other) - address(call, guard.written);
      if (distance <= guard.low || distance >= guard.high) continue;
      int64_t phase = (distance % guard.period + guard.period) % guard.period;
      if (distance == 0 ? !guard.may_coincide : phase < guard.gap_low || phase > guard.gap_high) return false;
    }
    return true;
  }

  using Results = c10::SmallVector<c10::IValue, 4>;

  Results replay(const Driver& driver, const Call& call) const {
    c10::DeviceGuard guard(device);
    void *stream = nullptr, *current = nullptr;
    // A thread has no context until it has called the CUDA runtime, which a cached allocation does not.
    driver.check(driver.get_context(&current));
    if (current == nullptr) driver.check(driver.set_context(reinterpret_cast<void*>(context)));
    TORCH_CHECK(driver.current_stream(device.index(), &stream) == 0, "xpu_extension: no current stream");

    Slots slots(call.inputs, buffers.size());
    for (const Step& step : steps) {
      for (int64_t slot : step.allocated) allocate(slots, slot);
      if (const Launch* launch = std::get_if<Launch>(&step.action)) {
        run(driver, *launch, call, slots, stream);
      } else {
        run(std::get<OpCall>(step.action), slots);
      }
      for (int64_t slot : step.freed) slots.free(slot);
    }
    for (int64_t slot : untouched) allocate(slots, slot);

    Results returned;
    for (const Value& result : results) returned.push_back(result.in(slots));
    return returned;
  }

 private:
  static Launch read_launch(py::handle packed) {
    auto [function, threads, shared, grid, arguments] =
        packed.cast<std::tuple<uintptr_t, unsigned, unsigned, std::array<unsigned, 3>, py::handle>>();
    return {function, grid, threads, shared, ints(arguments)};
  }

  static OpCall read_call(py::handle packed) {
    auto [name, overload, values, results] = packed.cast<std::tuple<std::string, std::string, py::list, py::handle>>();
    OpCall call{c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), overload.c_str()), {}, ints(results)};
    for (const c10::Argument& argument : call.op.schema().arguments()) {
      call.arguments.emplace_back(values[call.arguments.size()].cast<py::tuple>(), argument.type(),
                                  argument.real_type(), argument.N());
    }
    return call;
  }

  at::Tensor empty(const Buffer& buffer) const {
    c10::DispatchKeySet keys(device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
    return at::detail::empty_strided_generic(buffer.shape, buffer.strides, allocator_of(device.type()), keys,
                                             buffer.dtype);
  }

  void allocate(Slots& slots, size_t slot) const {
    const size_t index = slot - slots.inputs.size();
    if (size_t bytes = buffers[index].scratch_bytes) {
      slots.scratch[index] = allocator_of(device.type())->allocate(bytes);
    } else {
      slots.tensors[index] = empty(buffers[index]);
    }
  }

  void run(const OpCall& call, Slots& slots) const {
    c10::impl::ExcludeDispatchKeyGuard as_written(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                  c10::autocast_dispatch_keyset);
    torch::jit::Stack stack;
    stack.reserve(call.arguments.size());
    for (const Value& argument : call.arguments) stack.push_back(argument.in(slots));
    call.op.callBoxed(stack);

    size_t seen = 0;
    auto keep = [&](const c10::IValue& value) {
      if (seen == call.results.size() || !(value.isTensor() || value.isNone())) return;
      if (int64_t slot = call.results[seen++]; slot >= 0) {
        const size_t index = slot - slots.inputs.size();
        slots.tensors[index] = fitted(call, value, buffers[index]);
      }
    };
    for (const c10::IValue& value : stack) {
      for (const c10::IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef(value)) keep(item);
    }
    while (seen < call.results.size()) keep(c10::IValue());
  }

  // A result in the layout that the plan was made for, or with a size of -1 as it comes.
  at::Tensor fitted(const OpCall& call, const c10::IValue& value, const Buffer& layout) const {
    if (layout.shape.size() == 1 && layout.shape[0] < 0) return value.isNone() ? at::Tensor() : value.toTensor();
    TORCH_CHECK(
        !is_absent(value) && value.toTensor().scalar_type() == layout.dtype && value.toTensor().sizes() == layout.shape,
        "xpu_extension: a result of ", call.op.operator_name(), " is not of the planned dtype and shape");
    const at::Tensor& tensor = value.toTensor();
    bool fits = bits_of(tensor.const_data_ptr()) % 16 == 0;
    for (size_t dim = 0; dim < layout.shape.size(); dim++) {
      fits &= layout.shape[dim] <= 1 || layout.strides[dim] == tensor.strides()[dim];
    }
    if (!fits) return empty(layout).copy_(tensor);
    return tensor.strides() == layout.strides ? tensor : view_of(tensor, layout.dtype, layout.shape, layout.strides, 0);
  }

  // Triton appends pointers to scratch memory, which these kernels never use.
  static constexpr size_t kTrailingParameters = 4;

  static int64_t address(const Call& call, size_t slot) {
    return reinterpret_cast<int64_t>(call.inputs[slot]->toTensor().const_data_ptr());
  }

  static void run(const Driver& driver, const Launch& launch, const Call& call, const Slots& slots, void* stream) {
    // Each parameter has 8 bytes, of which a narrower type reads the first: hosts are little-endian.
    const size_t count = launch.arguments.size() / 3;
    c10::SmallVector<int64_t, 48> words(count + kTrailingParameters, 0);
    for (size_t i = 0; i < count; i++) {
      const size_t slot = launch.arguments[3 * i + 1];
      const int64_t number = launch.arguments[3 * i + 2];
      switch (static_cast<Source>(launch.arguments[3 * i])) {
        case Source::kNumber:
          words[i] = number;
          break;
        case Source::kPointer:
          words[i] = number + slots.address(slot);
          break;
        case Source::kInt64:
          words[i] = call.number<int64_t>(slot);
          break;
        case Source::kFloat32:
          words[i] = bits_of(static_cast<float>(call.number<double>(slot)));
          break;
        case Source::kFloat64:
          words[i] = bits_of(call.number<double>(slot));
          break;
      }
    }
    c10::SmallVector<void*, 48> parameters;
    for (int64_t& word : words) parameters.push_back(&word);
    auto [x, y, z] = launch.grid;
    driver.check(driver.launch(reinterpret_cast<void*>(launch.function), x, y, z, launch.threads, 1, 1,
                               launch.shared_bytes, stream, parameters.data(), nullptr));
  }
};

}  // namespace xpu_extension
