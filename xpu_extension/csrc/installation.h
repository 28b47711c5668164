// Registering the launcher's kernels with the dispatcher.
#pragma once

#include <thread>

#include "gradient.h"
#include "shortcut.h"

namespace xpu_extension {

// A kernel that `torch.library.get_kernel` returned.
struct CapturedKernel final : c10::OperatorKernel {
  c10::SafeKernelFunction kernel;

  explicit CapturedKernel(c10::SafeKernelFunction kernel) : kernel(std::move(kernel)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    kernel.callBoxed(op, keys, stack);
  }
};

template <typename Functor, typename... Arguments>
c10::KernelFunction boxed(Arguments&&... arguments) {
  return c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Functor>(std::forward<Arguments>(arguments)...));
}

// A `torch::Library` would parse each op's name again, whenever an outermost block opens.
struct Installed {
  std::vector<c10::RegistrationHandleRAII> handles;

  // To take over from the Python launcher, `natives` has for each override the kernel that lies under that one's.
  Installed(const std::vector<Override*>& overrides, const std::vector<Gradient*>& gradients,
            const std::vector<Shortcut*>& shortcuts, const std::vector<c10::SafeKernelFunction*>& natives) {
    // The dispatcher warns that a kernel is being overridden, which is the point.
    struct Silence : c10::WarningHandler {
      void process(const c10::Warning&) override {}
    } silence;
    c10::WarningUtils::WarningHandlerGuard guard(&silence);
    // The dispatcher's table must not be read while it changes. These ops all need the GIL now, which this thread
    // holds, so a thread that calls one stops there. This gives each the time to get so far.
    if (!natives.empty()) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    for (size_t i = 0; i < overrides.size(); i++) {
      Override& self = *overrides[i];
      const c10::DispatchKey key = PlainCall(self.device_type).backend;
      auto native = natives.empty() ? installed_kernel(self.op, key) : boxed<CapturedKernel>(*natives.at(i));
      add(self.op, key, boxed<Kernel>(self, std::move(native)));
    }
    for (Gradient* self : gradients) {
      const c10::DispatchKey key = self->is_plain.autograd;
      add(self->forward, key, boxed<GradientKernel>(*self, installed_kernel(self->forward, key)));
    }
    // Inference mode skips autograd's key. The backend's alone would lose the gradients, so it comes second.
    for (Shortcut* self : shortcuts) {
      add(self->composite, self->is_plain.autograd, boxed<ShortcutKernel>(*self));
      add(self->composite, self->is_plain.backend, boxed<ShortcutKernel>(*self));
    }
  }

 private:
  void add(const c10::OperatorHandle& op, c10::DispatchKey key, c10::KernelFunction kernel) {
    handles.push_back(c10::Dispatcher::singleton().registerImpl(op.operator_name(), key, std::move(kernel),
                                                                std::nullopt, nullptr, "xpu_extension"));
  }
};

}  // namespace xpu_extension
