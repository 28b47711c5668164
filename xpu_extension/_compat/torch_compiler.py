"""Dynamo's and AOTAutograd's private APIs. Importing this imports those."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch._dynamo
import torch._functorch.config
from torch._decomp import get_decompositions
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo import convert_frame, output_graph
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import TorchRuntimeError
from torch._dynamo.symbolic_convert import InstructionTranslator, TensorifyState
from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
from torch._dynamo.variables import TensorVariable
from torch._functorch import partitioners
from torch._functorch._aot_autograd import graph_compile, runtime_wrappers
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta, OutputType
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.utils.checkpoint import CheckpointPolicy

from .._base.errors import describe
from .._base.garbage import without_collections
from .._base.progress import status
from . import torch_api

without_python_decompositions = no_python_dispatcher
storage_of: Callable[[torch.Tensor], int] = vars(torch._C)["_storage_id"]

_FIRST_BUCKET = "_DEFAULT_FIRST_BUCKET_BYTES"
_SETTINGS = {
    "recompile_limit": 64,  # layers that a graph break separates share their code, and each may need a graph
    "accumulated_recompile_limit": 1024,
    "skip_nnmodule_hook_guards": False,
    "record_runtime_overhead": False,  # two calls before each graph, which only mark a profile
}


def pytorchs_decompositions(names: Iterable[str]) -> dict[Any, Callable[..., Any]]:
    return dict(get_decompositions([getattr(torch.ops.aten, name) for name in names]))


def save_always(node: Node) -> None:
    """Even inside a checkpoint."""
    node.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def is_plain_fake(example: object) -> bool:
    """Whether an example in Dynamo's graph stands for a dense tensor, of no subclass and under no transform."""
    return type(example) is FakeTensor and example.layout == torch.strided and not example.is_nested


@contextlib.contextmanager
def restoring_modes_on_error(device_type: str) -> Iterator[None]:
    """Dynamo's graph enters and leaves autocast and `no_grad` by calls, which an error skips."""
    autocast, trains = (
        (torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)),
        torch.is_grad_enabled(),
    )
    torch.autocast_increment_nesting()
    depth = torch.autocast_decrement_nesting()
    try:
        yield
    except BaseException:
        torch.autocast_increment_nesting()
        while torch.autocast_decrement_nesting() > depth:
            torch.clear_autocast_cache()
        torch.set_autocast_enabled(device_type, autocast[0])
        torch.set_autocast_dtype(device_type, autocast[1])
        torch.set_grad_enabled(trains)
        raise


def frame_name() -> str:
    """Of the function that is being captured."""
    try:
        return name_of(InstructionTranslator.current_tx().f_code)
    except AttributeError:
        return "a graph"


def name_of(code: CodeType) -> str:
    return getattr(code, "co_qualname", code.co_name).replace("torch_dynamo_resume_in_", "the rest of ")


def graph_break_of(module: GraphModule) -> str | None:
    """Why and where Dynamo ended the graph, unless at the function's end."""
    cause: Any = getattr(module, "compile_subgraph_reason", None)
    if not cause or not cause.graph_break:
        return None
    where = [f" at {frame.filename}:{frame.lineno}" for frame in cause.user_stack[-1:]]
    return cause.reason.strip().splitlines()[0].rstrip(".") + "".join(where)


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or tensor._has_symbolic_sizes_strides:
        return False
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def _gradient_layout(
    output: torch.Tensor, *options: Any, usual: Any = MemoryFormatMeta.from_tensor, **more: Any
) -> Any:
    """AOTAutograd copies a gradient into its output's strides, where an expanded or unfolded one has no room for it."""
    if _overlaps_itself(output):
        return MemoryFormatMeta(memory_format=torch.contiguous_format)
    return usual(output, *options, **more)


def _keeping_scalar_inputs(module: GraphModule) -> Any:
    """Dynamo takes a 0-d float64 on the CPU for a float, captures again without it, and so drops a change in place."""
    inputs = module.graph.find_nodes(op="placeholder")
    tensors = [node for node in inputs if not any([user.target == "item" for user in node.users])]
    memos = [getattr(node.meta.get("example_value"), "item_memo", None) for node in tensors]
    names, usual = {str(memo) for memo in memos if isinstance(memo, torch.SymFloat)}, TensorifyState.should_specialize
    return mock.patch.object(TensorifyState, "should_specialize", lambda name: name in names or usual(name))


def _without_first_call_check(context: Any) -> None:
    """AOTAutograd checks custom ops at a graph's first call, under a dispatch mode.

    That mode turns off lazy conjugation inside every op, so a complex `pinv` comes out wrong.
    """
    context._is_first = False


class Compiled(NamedTuple):
    function: Callable[..., Any] | None
    """None if a changed input overlaps another. It would hold only for that overlap, and nothing guards it."""
    changed: Sequence[int] = ()
    """The inputs that it changes."""
    restrided: Sequence[int] = ()
    """Those of them of which it returns a view that AOTAutograd makes with `as_strided`."""


def through_autograd(
    module: GraphModule,
    example_inputs: Sequence[Any],
    compiler: Callable[[str, GraphModule], Any],
    partitioner: Callable[..., Any],
    decompositions: dict[Any, Callable[..., Any]],
) -> Compiled:
    """`compiler` takes a graph's role and the graph."""

    def compiler_for(role: str) -> Callable[..., Any]:
        def compile_graph(graph: GraphModule, inputs: Any) -> Any:
            compiled = compiler(role, graph)
            compiled._boxed_call = True  # it takes a list
            return compiled

        return compile_graph

    backend: Any = aot_autograd(
        fw_compiler=compiler_for("forward"),
        bw_compiler=compiler_for("backward"),
        inference_compiler=compiler_for("inference"),
        partition_fn=partitioner,
        decompositions=decompositions,
        keep_inference_input_mutations=True,
    )
    # We never write to a saved tensor, so a second backward with retain_graph needs no refusal.
    # A backward pass is called outside autocast, where an op that ran in fp32 gets its gradient in fp32.
    with (
        torch._functorch.config.patch(donated_buffer=False, backward_pass_autocast="off", cse=False),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        # Nothing runs or reads the Python source of these graphs.
        _use_lazy_graph_module(True),
        mock.patch.object(graph_compile, "_log_joint_graph", lambda *_: None),
        mock.patch.object(graph_compile, "_log_fw_bw_graphs", lambda *_: (None, None)),
        mock.patch.object(MemoryFormatMeta, "from_tensor", _gradient_layout),
        mock.patch.object(runtime_wrappers._FirstInvocationContext, "__init__", _without_first_call_check),
        _keeping_scalar_inputs(module),
    ):
        compiled = backend(module, example_inputs).__wrapped__  # its caller is hidden from Dynamo already
    if not (metadata := context.fw_metadata if (context := TracingContext.try_get()) else None):
        return Compiled(compiled)
    metadata.bw_donated_idxs = []  # torch 2.11 takes its None for "some"
    if len(metadata.input_info) != len(example_inputs):
        return Compiled(None)
    changed = [index for index, info in enumerate(metadata.input_info) if info.mutates_data]
    views = [info for info in metadata.output_info if info.output_type is OutputType.alias_of_input]
    bases = {info.base_idx for info in views if not _is_replayed(info.view_meta_sequence)}
    return Compiled(compiled, changed, [index for index in changed if index in bases])


def _is_replayed(views: Any) -> bool:
    return views is not None and not any([view.has_symbolic_inputs for view in views.sequence])


def partition(joint: GraphModule, inputs: Any, recomputed: Iterable[Any], **options: Any) -> Any:
    ops = partitioners.get_default_op_list()
    for known in (ops.recomputable_ops, ops.fusible_ops):
        known.update(recomputed)
    with mock.patch.object(partitioners, "get_default_op_list", lambda: ops):
        return partitioners.min_cut_rematerialization_partition(joint, inputs, **options)


def backward_node_of(outputs: Sequence[Any]) -> Any:
    for output in outputs:
        base = getattr(output, "_base", None)
        node = getattr(output if base is None else base, "grad_fn", None)
        if hasattr(getattr(node, "_forward_cls", None), "_aot_id"):
            return node
    return None


@contextlib.contextmanager
def _our_settings() -> Iterator[None]:
    """No other thread captures meanwhile, so no other sees them."""
    ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    first_bucket = min(ddp.bucket_bytes_cap, vars(torch.distributed)[_FIRST_BUCKET]) if ddp is not None else None
    with (
        convert_frame.compile_lock,
        without_collections(),
        torch._dynamo.config.patch(_SETTINGS),
        # For these Dynamo would log a page, capture the frame again, and skip it without telling us.
        mock.patch.object(output_graph, "exceptions_allowed_to_be_fallback", ()),
        # Fake tensors log the error of an invalid call, which the user is about to get from the real one.
        mock.patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True),
        # At `.item()` Dynamo logs a page of advice. `explain` tells of that graph break as of any other.
        mock.patch.object(TensorVariable, "_warn_capture_scalar_outputs", mock.Mock(), create=True),
        # Dynamo cuts a graph at DDP's buckets, and refuses any that are smaller than the usual first one.
        mock.patch.object(torch.distributed, _FIRST_BUCKET, first_bucket) if first_bucket else contextlib.nullcontext(),
    ):
        yield


def prefer_older_graphs() -> None:
    """Dynamo tries a frame's last used graph first, so a call that two graphs fit may get either.

    This lasts for the process. The setting cannot be read, so putting it back could undo the program's own.
    """
    vars(torch._C._dynamo.eval_frame)["_set_lru_cache"](False)


def is_fx_tracing() -> bool:
    """Older versions have one flag for all threads, which a capture sets too. So this waits for another's to end."""
    if not torch_api.is_fx_tracing():
        return False
    with convert_frame.compile_lock:
        return torch_api.is_fx_tracing()


class Failure(NamedTuple):
    cause: str
    callees: FrameAction
    """Whether the functions that the frame calls are still captured."""


def optimized(
    function: Callable[..., Any],
    backend: Callable[..., Any],
    given_up: Mapping[CodeType, Failure],
    on_failure: Callable[[CodeType, Failure], None],
) -> Callable[..., Any]:
    """Like `torch.compile`, but with settings of its own, and a frame that cannot be captured just runs.

    Dynamo would mark such a frame's code, and the user's own `torch.compile` would then skip it too.
    """
    context: Any = torch._dynamo.optimize(backend)
    if not hasattr(context, "callback"):
        return function  # Dynamo is turned off

    class Callback(convert_frame.CatchErrorsWrapper):
        def __call__(self, frame: Any, *arguments: Any) -> Any:
            if (failure := given_up.get(frame.f_code)) is None:
                try:
                    with _our_settings(), status(f"capturing {name_of(frame.f_code)}"):
                        result = super().__call__(frame, *arguments)
                    if result.frame_exec_strategy.cur_action != FrameAction.RUN_ONLY:
                        return result
                    failure = Failure(f"It needed more than {_SETTINGS['recompile_limit']} graphs", FrameAction.DEFAULT)
                except Exception as error:
                    failure = _failure(error)
                on_failure(frame.f_code, failure)
            strategy = FrameExecStrategy(FrameAction.SKIP, failure.callees)
            return ConvertFrameReturn(frame_exec_strategy=strategy, apply_to_code=False)

    context.callback.__class__ = Callback
    return context(function)


def _failure(error: Exception) -> Failure:
    """An op that fails on fake tensors is mostly the user's error, which should not wait for further captures."""
    cause = describe(getattr(error, "inner_exception", error)).strip().splitlines()[0]
    return Failure(cause, FrameAction.SKIP if isinstance(error, TorchRuntimeError) else FrameAction.DEFAULT)
