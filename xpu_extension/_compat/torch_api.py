"""PyTorch's private APIs."""

import atexit
import contextlib
import ctypes
import functools
import inspect
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad
from torch.fx import _symbolic_trace
from torch.utils._contextlib import context_decorator as decorate_with_context
from torch.utils._device import DeviceContext

from .._base.threads import Helper

__all__ = ["decorate_with_context"]

F = TypeVar("F", bound=Callable[..., Any])

THREAD_STATE_KEY = "xpu_extension"
_MAIN_THREAD = threading.main_thread().ident
_intercepting = threading.RLock()

below_autograd = torch._C._AutoDispatchBelowAutograd
any_requires_grad: Callable[..., bool] = vars(torch._C)["_any_requires_grad"]
is_functorch_wrapper = torch._C._functorch.is_functorch_wrapped_tensor
without_torch_function = torch._C.DisableTorchFunction
has_storage = torch._C._has_storage
is_deterministic = torch._C._get_deterministic_algorithms
saved_tensor_hooks = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, False)
has_names: Callable[[torch.Tensor], bool] | None = getattr(torch.Tensor, "has_names", None)
is_fx_tracing: Callable[[], bool] = getattr(
    _symbolic_trace, "_get_is_fx_tracing", lambda: vars(_symbolic_trace)["_is_fx_tracing_flag"]
)
"""Before torch 2.14, on any thread."""

_is_stashed, _get_stashed = torch._C._is_key_in_tls, torch._C._get_obj_in_tls
_unstash = getattr(torch._C, "_remove_obj_from_tls", None)


def read_thread_state() -> Any:
    return _get_stashed(THREAD_STATE_KEY) if _is_stashed(THREAD_STATE_KEY) else None


def write_thread_state(value: list[Any]) -> None:
    """Unlike a `threading.local`, this state follows a backward pass onto autograd's threads."""
    if not value and _unstash:
        _unstash(THREAD_STATE_KEY)
        return
    if threading.get_ident() != _MAIN_THREAD:
        _let_threads_finish()
    references = sys.getrefcount(value)
    torch._C._stash_obj_in_tls(THREAD_STATE_KEY, value)
    if sys.getrefcount(value) == references:
        # PyTorch 2.11 keeps the object without taking a reference, yet drops one when it lets go.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


@functools.cache
def _let_threads_finish() -> None:
    # A thread that ends inside a block, or on torch 2.11 after one, takes the GIL to free its state when `join` has
    # already returned. If the interpreter is shutting down by then, the process aborts.
    atexit.register(time.sleep, 0.02)


def hide_from_dynamo(function: F) -> F:
    """Like `torch.compiler.disable`, without importing Dynamo or adding a wrapper to each call."""
    try:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return torch.compiler.disable(function)
    function.__dict__.update(_torchdynamo_disable=True, _torchdynamo_disable_msg=None)
    return function


def is_only_thread() -> bool:
    """Whether no other thread can be dispatching ops. Process groups run some on threads that Python cannot see."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    known = {thread.ident: thread for thread in threading.enumerate()}
    running = [ident for ident in {*known, *sys._current_frames()} if type(known.get(ident)) is not Helper]
    return len(running) == 1 and not distributed


def destroy_library(library: torch.library.Library) -> None:
    library._destroy()


def destroy_with(library: torch.library.Library, destroy: Callable[[], None]) -> None:
    """Destroying the library then calls that function."""
    handle: Any = SimpleNamespace(destroy=destroy)
    library._registration_handles.append(handle)


def forget_dispatch(namespace: str, names: Iterable[str]) -> None:
    """Tracing remembers at which keys an op has kernels, and would crash in calling one that was removed."""
    for name in names:
        overload_of(namespace, name)._dispatch_cache.clear()


@functools.cache
def overload_of(namespace: str, name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def has_kernel(namespace: str, name: str, dispatch_key: str) -> bool:
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(f"{namespace}::{name}", dispatch_key)


def schema_of(overload: Any) -> torch.FunctionSchema:
    return overload._schema


def is_overload(value: object) -> bool:
    return isinstance(value, torch._ops.OpOverload)


def bound_arguments(overload: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Every argument in schema order, with defaults filled in."""
    declared, left = overload._schema.arguments, dict(kwargs)
    rest = declared[len(args) :]
    missing = [argument.name for argument in rest if argument.name not in left and not argument.has_default_value()]
    values = [*args, *[left.pop(argument.name, argument.default_value) for argument in rest]]
    if missing or left or len(args) > sum(not argument.kwarg_only for argument in declared):
        raise TypeError(f"the arguments of a call do not fit {overload._schema}")
    return values


def spread_arguments(overload: Any, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """The reverse of `bound_arguments`."""
    keywords = [argument.name for argument in overload._schema.arguments if argument.kwarg_only]
    count = len(values) - len(keywords)
    return values[:count], dict(zip(keywords, values[count:], strict=True))


def kernel_caller(overload: Any) -> Callable[..., Any]:
    """Calls it without a Python frame in between."""
    return overload._op


def plain_apply(function: Any) -> Callable[..., Any]:
    """An `autograd.Function`'s `apply`, less the Python that deals with `torch.func` and its tensors."""
    return super(torch.autograd.Function, function).apply


def dispatch_key_of(device_type: str) -> str:
    return torch._C._dispatch_key_for_device(device_type)


def key_set_of(dispatch_key: str) -> Any:
    return torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, dispatch_key))


def plain_call_test(dispatch_key: str) -> Callable[[Any], bool]:
    """Tells from its key set whether a call is on dense tensors of this backend, under no mode or transform.

    Hooks on saved tensors count as one: checkpointing expects a rerun, in a block or not, to save the same tensors.
    """
    plain = 0
    for key in (dispatch_key, f"Autograd{dispatch_key}", "ADInplaceOrView", "BackendSelect"):
        plain |= key_set_of(key).raw_repr()
    return lambda keys: not keys.raw_repr() & ~plain and forward_ad._current_level < 0 and saved_tensor_hooks() is None


def checkpoint_of(hooks: tuple[Any, Any]) -> tuple[Any, bool]:
    """The non-reentrant checkpoint, if any, whose hooks on saved tensors these are, and whether it is recomputing."""
    pack = inspect.unwrap(hooks[0]) if hasattr(hooks[0], "__wrapped__") else hooks[0]
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None, False
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
    if "target_frame_ref" in cells:
        return cells["target_frame_ref"].cell_contents(), True
    return cells["frame"].cell_contents if "frame" in cells else None, False


def is_in_checkpoint() -> bool:
    """Whether either pass of a non-reentrant checkpoint is running. Both must save the same tensors."""
    return (hooks := saved_tensor_hooks()) is not None and checkpoint_of(hooks)[0] is not None


def is_plain_eager() -> bool:
    """Whether no tracer, mode or transform is watching. Each may know only PyTorch's ops, or change their meaning."""
    if torch._C._is_torch_function_mode_enabled() and any(
        type(mode) is not DeviceContext for mode in torch.overrides._get_current_function_mode_stack()
    ):
        return False
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return False
    return forward_ad._current_level < 0 and not torch._C._is_tracing()


def is_transformed() -> bool:
    """Whether `torch.func`, forward AD or an exporter is at work. None of them can follow an op of ours."""
    # In torch 2.11, `is_exporting()` holds in any Dynamo frame. Torch 2.16 has no flag.
    flag = getattr(torch.compiler, "_is_exporting_flag", None)
    is_tracing = (torch.compiler.is_exporting() if flag is None else flag) or torch.jit.is_tracing()
    return is_tracing or torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


@functools.cache
def multiplies_into_fp32(device: torch.device) -> bool:
    """Whether `addmm` takes an `out_dtype` there."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    with without_torch_function(), torch._C._DisableTorchDispatch():
        yield


@contextlib.contextmanager
def dispatching_to(handler: Any) -> Iterator[None]:
    """Its `__torch_dispatch__` gets this thread's ops. A `TorchDispatchMode` would load Dynamo and set global flags."""
    torch._C._push_on_torch_dispatch_stack(handler)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def call_composite(overload: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Its kernel that is written in other ops. Raises `NotImplementedError` if it has none."""
    for key in ("CompositeExplicitAutograd", "CompositeImplicitAutograd"):
        if torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key):
            return overload._op_dk(getattr(torch._C.DispatchKey, key), *args, **kwargs)
    raise NotImplementedError(overload.name())


def call_node(node: Any, grad: torch.Tensor) -> Any:
    """An autograd node's formula, without the engine, for the gradient of its first result alone."""
    grads = grad, *[None] * (len(node._input_metadata) - 1)
    return node.apply(*grads) if isinstance(node, torch.autograd.function.BackwardCFunction) else node(*grads)


def node_of_base(tensor: torch.Tensor) -> Any:
    """Asking a view could rebuild its node, which must not happen below autograd."""
    return (tensor if tensor._base is None else tensor._base).grad_fn


def gradient_taken_by(node: Any) -> tuple[torch.dtype, tuple[int, ...]]:
    return (first := node._input_metadata[0]).dtype, tuple(first.shape)


def embedding_options(node: Any) -> tuple[int, int, bool]:
    """The last arguments of `embedding_dense_backward`. The node gives a padding index of -1 as unsigned."""
    rows, padding = node._saved_weight_sym_argsize_0, node._saved_padding_idx
    return rows, padding if padding < rows else -1, node._saved_scale_grad_by_freq


def is_capturing(device_type: str) -> bool:
    """Whether a device graph is being captured, in which nothing may wait for a value."""
    return getattr(torch.get_device_module(device_type), "is_current_stream_capturing", bool)()


def autocasts(op: str, device_type: str) -> bool:
    """Whether autocast has a rule for the ATen op on that device."""
    key = f"Autocast{dispatch_key_of(device_type)}"
    return hasattr(torch._C.DispatchKey, key) and torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", key)


_MODULE_STORES = "_parameters", "_buffers", "_modules"
REPLICATE = "_replicate_for_data_parallel"
"""The method by which `nn.DataParallel` copies a module."""


def store_of(module: torch.nn.Module, name: str) -> str | None:
    """Which of the module's dicts holds that attribute, unless ordinary lookup finds it."""
    if name in module.__dict__ or hasattr(type(module), name):
        return None
    return next((store for store in _MODULE_STORES if name in module.__dict__.get(store, ())), None)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling it does more than run its forward."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    return bool(module._compiled_call_impl or torch.nn.modules.module._has_any_global_hook())


@contextlib.contextmanager
def intercepted_calls(modules: Iterable[torch.nn.Module], interceptor: Callable[..., Any]) -> Iterator[None]:
    """A call of one of them becomes `interceptor(module, the usual call, *args, **kwargs)`, ahead of its hooks."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_intercepting)
        for module in modules:
            compiled, own = module._compiled_call_impl, module.__dict__
            stack.callback(own.__setitem__, "_compiled_call_impl", compiled)
            own["_compiled_call_impl"] = functools.partial(interceptor, module, compiled or module._call_impl)
        yield


def needs_decomposed_backward(grad: torch.Tensor) -> bool:
    """Whether a backward pass is itself differentiated or batched, which only ATen's ops can follow."""
    if torch.is_grad_enabled() or forward_ad._current_level >= 0:
        return True
    return torch._C._are_functorch_transforms_active() or torch._C._functorch.is_legacy_batchedtensor(grad)


def view_flags_reader(overload: Any) -> Callable[[torch.Tensor], Any] | None:
    """Reads those of a tensor's flags that can reach this op. For most ops the dispatcher resolves the lazy ones."""
    if any(torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key) for key in ("Negative", "Conjugate")):
        return lambda tensor: tensor.is_neg() + 2 * tensor.is_conj() + 4 * bool(has_names and has_names(tensor))
    return has_names


def allocator_for(device: torch.device) -> Callable[[Sequence[int], Sequence[int], torch.dtype], torch.Tensor]:
    """`empty_strided` on `device`, which must be the current one."""
    direct = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}", None)
    return direct or (lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device))


@contextlib.contextmanager
def as_written(device_type: str) -> Iterator[None]:
    """Ops run with the arguments that they are given: below autograd, autocast and `__torch_function__`."""
    with (
        without_torch_function(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch.autocast(device_type, enabled=False),
    ):
        yield


def takes_numbers_as_tensors(overload: Any) -> bool:
    """Whether a call from Python may give a number for a tensor, as it may to `add`."""
    return torch._C._should_allow_numbers_as_tensors(overload.overloadpacket.__name__)
