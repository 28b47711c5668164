// A plan as plain data, and its replay. `pack` in _launchers/cpp.py writes the tuples that are read here.
#pragma once

#include "call.h"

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
    size_t scratch_bytes;  // 0 for a result
  };
  struct Launch {
    uintptr_t function;
    std::array<unsigned, 3> grid;
    unsigned threads, shared_bytes;
    std::vector<int64_t> arguments;  // source, slot, and a number's bits or a pointer's offset
  };
  struct Apart {
    int64_t written, other, low, high, may_coincide, period, gap_low, gap_high;
  };

  c10::Device device;
  uintptr_t context;
  std::vector<Buffer> buffers;
  std::vector<Launch> launches;
  std::vector<int64_t> results, written;  // slots; -1 is a result that was not asked for
  std::vector<std::tuple<size_t, double, double, bool>> ranges;
  std::vector<Apart> apart;

  Plan(c10::DeviceType type, const py::tuple& packed)
      : device(type, packed[0].cast<int>()), context(packed[1].cast<uintptr_t>()) {
    for (py::handle item : packed[2]) {
      auto [shape, strides, dtype, bytes] = item.cast<std::tuple<py::handle, py::handle, py::handle, size_t>>();
      buffers.push_back({ints(shape), ints(strides), scalar_type_of(dtype), bytes});
    }
    for (py::handle item : packed[3]) {
      auto [function, threads, shared, grid, arguments] =
          item.cast<std::tuple<uintptr_t, unsigned, unsigned, std::array<unsigned, 3>, py::handle>>();
      launches.push_back({function, grid, threads, shared, ints(arguments)});
    }
    results = ints(packed[4]);
    written = ints(packed[5]);
    ranges = packed[6].cast<decltype(ranges)>();
    for (auto& g : packed[7].cast<std::vector<std::array<int64_t, 8>>>()) {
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

  using Results = c10::SmallVector<at::Tensor, 4>;

  Results replay(const Driver& driver, const Call& call) const {
    c10::DeviceGuard guard(device);
    void *stream = nullptr, *current = nullptr;
    // A thread has no context until it has called the CUDA runtime, which a cached allocation does not.
    driver.check(driver.get_context(&current));
    if (current == nullptr) driver.check(driver.set_context(reinterpret_cast<void*>(context)));
    TORCH_CHECK(driver.current_stream(device.index(), &stream) == 0, "xpu_extension: no current stream");

    c10::Allocator* allocator = allocator_of(device.type());
    c10::DispatchKeySet keys(device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
    Results outputs(buffers.size());
    c10::SmallVector<c10::DataPtr, 2> scratch;
    c10::SmallVector<void*, 8> pointers;
    for (size_t i = 0; i < buffers.size(); i++) {
      const Buffer& buffer = buffers[i];
      if (buffer.scratch_bytes) {
        scratch.push_back(allocator->allocate(buffer.scratch_bytes));
        pointers.push_back(scratch.back().get());
      } else {
        outputs[i] = at::detail::empty_strided_generic(buffer.shape, buffer.strides, allocator, keys, buffer.dtype);
        pointers.push_back(outputs[i].mutable_data_ptr());
      }
    }
    for (const Launch& launch : launches) run(driver, launch, call, pointers, stream);

    Results returned;
    const int64_t inputs = call.inputs.size();
    for (int64_t slot : results) {
      returned.push_back(slot < 0        ? at::Tensor()
                         : slot < inputs ? call.inputs[slot]->toTensor()
                                         : outputs[slot - inputs]);
    }
    return returned;
  }

 private:
  // Reads a list or a tuple, at a fraction of the cost of pybind11's general cast.
  static std::vector<int64_t> ints(py::handle sequence) {
    TORCH_CHECK(PyList_Check(sequence.ptr()) || PyTuple_Check(sequence.ptr()), "xpu_extension: a malformed plan");
    std::vector<int64_t> values(PySequence_Fast_GET_SIZE(sequence.ptr()));
    PyObject** items = PySequence_Fast_ITEMS(sequence.ptr());
    for (size_t i = 0; i < values.size(); i++) values[i] = PyLong_AsLongLong(items[i]);
    if (PyErr_Occurred()) throw py::error_already_set();
    return values;
  }

  // Triton appends pointers to scratch memory, which these kernels never use.
  static constexpr size_t kTrailingParameters = 4;

  static int64_t address(const Call& call, size_t slot) {
    return reinterpret_cast<int64_t>(call.inputs[slot]->toTensor().const_data_ptr());
  }

  static void run(const Driver& driver, const Launch& launch, const Call& call, c10::ArrayRef<void*> buffers,
                  void* stream) {
    // Each parameter has 8 bytes, of which a narrower type reads the first: hosts are little-endian.
    const size_t count = launch.arguments.size() / 3, inputs = call.inputs.size();
    c10::SmallVector<int64_t, 48> words(count + kTrailingParameters, 0);
    for (size_t i = 0; i < count; i++) {
      const size_t slot = launch.arguments[3 * i + 1];
      const int64_t number = launch.arguments[3 * i + 2];
      switch (static_cast<Source>(launch.arguments[3 * i])) {
        case Source::kNumber:
          words[i] = number;
          break;
        case Source::kPointer:
          words[i] = number + (slot < inputs ? address(call, slot) : bits_of(buffers[slot - inputs]));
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
