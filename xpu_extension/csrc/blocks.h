// Which block decides a call, found without the GIL. This mirrors `current` in _runtime/blocks.py.
#pragma once

#include <array>
#include <atomic>
#include <bitset>
#include <memory>
#include <mutex>

#include "torch_api.h"

namespace xpu_extension {

// An outcome is an op's hit, or its fallback for one reason. Python numbers them.
constexpr size_t kMaxOutcomes = 4096;
constexpr size_t kUncounted = kMaxOutcomes;

struct BlockState {
  std::bitset<kMaxOutcomes> serves;  // by the op's hit
  bool strict = false, checks = false, background = false;
  std::array<std::atomic<int64_t>, kMaxOutcomes> counts{};

  void count(size_t outcome) { counts[outcome].fetch_add(1, std::memory_order_relaxed); }
};

using SharedBlock = std::shared_ptr<BlockState>;

// A Python block holds its state in a capsule, or None if this launcher serves nothing in it.
inline SharedBlock state_in(PyObject* capsule) {
  return capsule == Py_None ? nullptr : *static_cast<SharedBlock*>(PyCapsule_GetPointer(capsule, nullptr));
}

struct Blocks {
  std::string thread_state_key;
  Py_ssize_t closed_offset = 0, state_offset = 0;  // of two slots of the Python class
  std::atomic<bool> has_default{false};
  std::mutex default_mutex;
  SharedBlock default_block;

  void set_default(SharedBlock block) {
    std::lock_guard<std::mutex> lock(default_mutex);
    has_default = block != nullptr;
    default_block = std::move(block);
  }

  // Reading the list needs no GIL: it is never changed, and the thread's state keeps it and its blocks alive.
  SharedBlock current() {
    if (PyObject* list = stashed_object(thread_state_key)) {
      for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); i++) {
        PyObject* block = PyList_GET_ITEM(list, i);
        if (slot(block, closed_offset) != Py_True) return state_in(slot(block, state_offset));
      }
    }
    if (!has_default) return nullptr;
    std::lock_guard<std::mutex> lock(default_mutex);
    return default_block;
  }

  static PyObject* slot(PyObject* object, Py_ssize_t offset) {
    return __atomic_load_n(reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + offset), __ATOMIC_RELAXED);
  }
};

}  // namespace xpu_extension
