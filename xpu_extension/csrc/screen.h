// Which matrix products are worth a key. The fields are those of `Screen` in ops/core/screen.py.
#pragma once

#include "torch_api.h"

namespace xpu_extension {

struct Screen {
  size_t left = 0;
  uint64_t dtypes = 0;  // a bit for each
  double least_work = 0;

  Screen() = default;
  explicit Screen(const py::tuple& fields) : left(fields[0].cast<size_t>()), least_work(fields[2].cast<double>()) {
    for (py::handle dtype : fields[1]) dtypes |= bit(scalar_type_of(dtype));
  }

  bool admits(const c10::IValue* arguments) const {
    const at::Tensor &a = arguments[left].toTensor(), &b = arguments[left + 1].toTensor();
    if (!(dtypes & bit(a.scalar_type())) || a.dim() < 2 || b.dim() < 2) return false;
    const int64_t columns = b.sizes().back();
    if (static_cast<double>(a.numel()) * columns < least_work) return false;
    return (columns * b.element_size() | row_bits(a) | row_bits(b)) % 16 != 0;
  }

 private:
  static uint64_t bit(c10::ScalarType dtype) { return uint64_t{1} << static_cast<int>(dtype); }

  // The bits that are set in the address or the length of any row, in bytes.
  static int64_t row_bits(const at::Tensor& tensor) {
    int64_t bits = tensor.storage_offset();
    const c10::IntArrayRef sizes = tensor.sizes(), strides = tensor.strides();
    for (size_t dim = 0; dim < sizes.size(); dim++) bits |= strides[dim] <= 1 ? sizes[dim] : strides[dim];
    return bits * tensor.element_size();
  }
};

}  // namespace xpu_extension
