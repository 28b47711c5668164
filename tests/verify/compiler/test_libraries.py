"""A compiled model in the hands of other libraries and tools."""

import copy
import inspect
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.verify.compiler.against_eager import (
    GRAPH,
    Gated,
    assert_close,
    check,
    fusing,
    rows,
    step,
    with_compiled_copy,
)
from tests.verify.integration.test_training import LOSS_TOLERANCE
from tests.verify.tools.test_dump import dump
from xpu_extension import compile, explain, uncompile

WIDTH = 16


@pytest.fixture
def accelerate():
    """Its state is the process's, and a Trainer leaves one behind."""
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    yield accelerate
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def gpt2(device):
    transformers = pytest.importorskip("tests.model_libraries").transformers
    settings = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    settings |= dict.fromkeys(["vocab_size", "n_embd", "n_inner"], WIDTH)
    config = transformers.GPT2Config(n_layer=1, n_head=2, bos_token_id=0, eos_token_id=None, **settings)
    return transformers.GPT2LMHeadModel(config).to(device)


@pytest.mark.usefixtures("accelerate")
def test_trainer_tracks_eagers_loss(gpt2, device, tmp_path):
    transformers = pytest.importorskip("tests.model_libraries").transformers
    if device.type != "cpu" and torch.accelerator.device_count() > 1:
        pytest.skip("with several GPUs, Trainer runs replicas, which are not compiled")
    steps = 2 if device.type == "cpu" else 50
    # Trainer drops the column that the forward's signature does not name.
    examples = [{"input_ids": tokens, "labels": tokens, "note": "unused"} for tokens in torch.randint(WIDTH, (2, 8))]

    def losses(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=steps,
            learning_rate=5e-4,
            logging_steps=1,
            save_strategy="no",
            use_cpu=device.type == "cpu",
            dataloader_pin_memory=False,
            disable_tqdm=True,
            report_to="none",
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=examples)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    expected = losses(copy.deepcopy(gpt2))
    with fusing(device) as report:
        ours = losses(compile(gpt2))
    assert report.hits[GRAPH] >= 2 * steps == 2 * len(ours) and ours[-1] < ours[0]
    torch.testing.assert_close(ours, expected, rtol=LOSS_TOLERANCE, atol=0)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(cache, gpt2, device):
    def generate(model):
        # For a static cache on a GPU, transformers would otherwise call torch.compile itself.
        options = {"cache_implementation": cache, "disable_compile": True, "max_new_tokens": 4}
        output = model.generate(prompt, output_logits=True, return_dict_in_generate=True, **options)
        return output.sequences, output.logits

    prompt = torch.randint(1, WIDTH, (2, 3), device=device)
    eager, model = with_compiled_copy(gpt2.eval(), device)
    with fusing(device) as report:
        ours = generate(model)
    assert_close(ours, generate(eager))
    assert report.hits[GRAPH] >= 4 and len(explain(model).graphs) <= 3


@pytest.mark.parametrize("order", ["adapter first", "compile first"])
def test_peft(order, device):
    peft = pytest.importorskip("tests.model_libraries") and pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["up"], init_lora_weights=False))

    base, x = Gated().to(device), rows(device)
    eager = adapted(copy.deepcopy(base))
    model = compile(adapted(base)) if order == "adapter first" else adapted(compile(base))
    check(eager, model, device, x)
    with eager.disable_adapter(), model.disable_adapter():
        check(eager, model, device, x)


@pytest.mark.parametrize("order", ["prepare first", "compile first"])
def test_accelerates_wrapper_comes_and_goes(order, accelerate, device, block):
    eager, x = Gated().to(device), rows(device)
    accelerator = accelerate.Accelerator(mixed_precision="bf16", cpu=device.type == "cpu")
    model, prepared = copy.deepcopy(eager), accelerator.prepare(copy.deepcopy(eager))
    model = accelerator.prepare(compile(model) if order == "compile first" else model)
    with block() as report:
        uncompile(model)(x)
    assert not report.hits[GRAPH]
    check(prepared, compile(model), device, x, tolerance=2**-5)
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    assert inspect.signature(model.forward) == inspect.signature(eager.forward)
    check(eager, compile(model), device, x)
    check(eager, pickle.loads(pickle.dumps(model)), device, x)
    assert "forward" not in vars(uncompile(model))


def test_a_grad_scaler_skips_the_step_that_overflows(device):
    def train(model):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device.type, 2.0**30)
        scaler.set_backoff_factor(2.0**-24)
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.float16):
                loss = model(x).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 2.0**6
        return list(model.parameters())

    eager, model = with_compiled_copy(Gated(), device)
    x = 2 * rows(device).detach()
    with fusing(device):
        ours = train(model)
    assert_close(ours, train(eager), 2**-10)


def test_threads_capture_and_run_at_once(device):
    eager, model = with_compiled_copy(Gated(), device)
    inputs, together = [rows(device, *shape, 8) for shape in ((4,), (4,), (2, 3))], threading.Barrier(3, timeout=120)

    def work(x):
        together.wait()
        with fusing(device) as report:
            results = [step(model, x) for _ in range(3)]
        return results, report.hits[GRAPH]

    with ThreadPoolExecutor(3) as pool:
        for x, ours in zip(inputs, list(pool.map(work, inputs)), strict=True):
            assert_close(ours, ([step(eager, x)] * 3, 6))


@pytest.mark.gpu
@pytest.mark.usefixtures("each_launcher")
def test_cuda_graph_capture(device):
    if device.type != "cuda":
        pytest.skip("needs CUDA graphs")
    eager, model = with_compiled_copy(Gated(), device)
    x, graph, stream = rows(device), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), fusing(device):
        step(model, x)
    with torch.cuda.graph(graph, stream=stream), fusing(device):
        results = step(model, x)
    for _ in range(2):
        x.detach().normal_()
        graph.replay()
        assert_close(results, step(eager, x))


def test_dump_writes_a_scripts_kernels(tmp_path, capsys, monkeypatch):
    for name in ("argv", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    script, folder = tmp_path / "train.py", tmp_path / "out"
    script.write_text("import torch, xpu_extension\n")
    assert dump(str(script), folder) == 1 and "ran no compiled graph" in capsys.readouterr().err
    step = "xpu_extension.compile(lambda x: x.tanh() * x)(torch.ones(64, requires_grad=True)).sum().backward()"
    script.write_text(script.read_text() + step)
    assert dump(str(script), folder) == 0
    assert len(list(folder.glob("train.sm_90.*.ptx"))) == len(bodies := sorted(folder.glob("*.py"))) == 2
    assert "tanh" in bodies[0].read_text() and "registers" in capsys.readouterr().out


@pytest.mark.parametrize("family", ["llama", "timm/vision_transformer"])
def test_a_family_of_models(family, device):
    families = pytest.importorskip("tests.verify.compiler.families")
    families.Trial(family, families.USES["training"], device).check()
