// Reading a call: the key of its plan, and its inputs by slot. This mirrors _launchers/keys.py and `Signature.inputs`.
#pragma once

#include <cmath>
#include <cstring>

#include "torch_api.h"

namespace xpu_extension {

enum class Role { kTensor, kList, kScalar, kConstant };  // as in _runtime/signature.py

using Key = c10::SmallVector<int64_t, 96>;

struct KeyHash {
  size_t operator()(const Key& key) const {
    uint64_t hash = 0;
    for (int64_t word : key) hash = ((hash << 5 | hash >> 59) ^ word) * 0x9e3779b97f4a7c15;
    return hash;
  }
};

template <typename T>
int64_t bits_of(T value) {
  int64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  return bits;
}

inline bool is_absent(const c10::IValue& value) {
  return value.isNone() || (value.isTensor() && !value.toTensor().defined());
}

struct Call {
  Key key;
  c10::SmallVector<const c10::IValue*, 12> inputs;

  Call(const std::vector<Role>& roles, const c10::IValue* arguments) {
    key.push_back(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
    for (size_t i = 0; i < roles.size(); i++) {
      const c10::IValue& value = arguments[i];
      if (is_absent(value)) {
        key.push_back(kNone);
      } else if (roles[i] == Role::kConstant) {
        add_constant(value);
      } else if (roles[i] == Role::kList) {
        key.push_back(value.toListRef().size());
        for (const c10::IValue& item : value.toListRef()) is_absent(item) ? key.push_back(kNone) : add_input(item);
      } else {
        add_input(value);
      }
    }
  }

  // The value of a number or of a 0-d host tensor.
  template <typename T>
  T number(size_t slot) const {
    const c10::IValue& value = *inputs[slot];
    if (!value.isTensor()) return value.toScalar().to<T>();
    return c10::fetch_and_cast<T>(value.toTensor().scalar_type(), value.toTensor().const_data_ptr());
  }

  // As a double, the first integers past int64 would equal its limit.
  double magnitude(size_t slot) const {
    const c10::IValue& value = *inputs[slot];
    auto type = value.isTensor() ? value.toTensor().scalar_type() : value.toScalar().type();
    return type == c10::ScalarType::UInt64 ? std::nextafter(number<double>(slot), INFINITY) : number<double>(slot);
  }

 private:
  // Every entry of the key starts with one of these or with a length, so no two calls can spell the same key.
  enum : int64_t { kNone = -16, kBool, kInt, kUnsigned, kFloat, kComplex, kTensor, kList, kString, kDevice };

  static int64_t category(c10::ScalarType type) {
    if (c10::isComplexType(type)) return kComplex;
    return c10::isFloatingType(type) ? kFloat : type == c10::ScalarType::Bool ? kBool : kInt;
  }

  void add_input(const c10::IValue& value) {
    inputs.push_back(&value);
    if (value.isInt() || value.isDouble()) return key.push_back(value.isInt() ? kInt : kFloat);
    if (!value.isTensor()) return key.push_back(category(value.toScalar().type()));
    const at::Tensor& tensor = value.toTensor();
    if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return key.push_back(category(tensor.scalar_type()));
    // The key set holds the device type and the conjugate, negative, zero and named bits.
    auto keys = tensor.key_set() - c10::autograd_dispatch_keyset_with_ADInplaceOrView;
    auto address = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
    // A tensor whose storage was freed, as FSDP does, has its offset for an address.
    int64_t alignment = address == tensor.storage_offset() * tensor.itemsize() ? 0 : address % 16 == 0 ? 1 : 2;
    const int64_t rank = tensor.dim(), device = tensor.get_device() + 1;
    key.resize_for_overwrite(key.size() + 3 + 2 * rank);
    int64_t* word = key.end() - 3 - 2 * rank;
    *word++ = kTensor;
    *word++ = keys.raw_repr();
    *word++ = ((rank * 1024 + device) * 256 + static_cast<int64_t>(tensor.scalar_type())) * 4 + alignment;
    const int64_t *sizes = tensor.sizes().data(), *strides = tensor.strides().data();
    for (int64_t dim = 0; dim < rank; dim++) {
      *word++ = sizes[dim];
      *word++ = strides[dim];
    }
  }

  void add_constant(const c10::IValue& value) {
    if (value.isList()) {
      key.append({kList, static_cast<int64_t>(value.toListRef().size())});
      for (const c10::IValue& item : value.toListRef()) add_constant(item);
    } else if (value.isString()) {
      key.append({kString, static_cast<int64_t>(value.toStringRef().size())});
      key.append(value.toStringRef().begin(), value.toStringRef().end());
    } else if (value.isDevice()) {
      key.append({kDevice, static_cast<int64_t>(value.toDevice().type()), value.toDevice().index()});
    } else if (value.isInt()) {
      key.append({kInt, value.toInt()});
    } else if (c10::Scalar scalar = value.toScalar(); scalar.isIntegral(false)) {
      key.append({kUnsigned, bits_of(scalar.toUInt64())});
    } else {
      c10::complex<double> number = scalar.toComplexDouble();
      key.append({scalar.isBoolean()   ? kBool
                  : scalar.isComplex() ? kComplex
                                       : kFloat,
                  bits_of(number.real()), bits_of(number.imag())});
    }
  }
};

}  // namespace xpu_extension
