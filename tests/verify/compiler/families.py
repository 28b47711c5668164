"""Tiny models of the families in transformers and timm, compiled, against eager.

    python -m tests.verify.compiler.families [--device cuda] [FAMILY ...]

A family is a model type of transformers, or "timm/" and a module of timm. Without any, it runs all that it can build.
"""

import argparse
import copy
import time
import warnings
from collections import Counter

import torch
from torch.utils._pytree import tree_leaves

from tests.model_libraries import timm, transformers
from tests.verify.compiler.against_eager import fusing
from xpu_extension import compile, explain

auto = transformers.models.auto.modeling_auto

BATCH, LENGTH, WIDTH, VOCABULARY, SIDE = 2, 8, 16, 40, 32
MOST_PARAMETERS = 3_000_000
SMALL = {
    1: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers depth n_group topk_group n_groups n_shared_experts layers_per_block",
    2: "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_kv_heads num_experts_per_tok moe_topk linear_num_key_heads linear_num_value_heads",
    4: "num_experts num_local_experts n_routed_experts state_size rotary_dim qk_rope_head_dim qk_nope_head_dim "
    "chunk_size num_conv_pos_embeddings num_conv_pos_embedding_groups",
    8: "head_dim d_kv d_head v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim linear_value_head_dim",
    WIDTH: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim intermediate_size "
    "ffn_dim d_ff n_inner d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size ffn_hidden_size "
    "shared_expert_intermediate_size pooler_hidden_size attention_hidden_size",
    SIDE: "image_size",
    VOCABULARY: "vocab_size",
    64: "max_position_embeddings n_positions",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}
HEADS = "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "IMAGE_CLASSIFICATION", "CTC"
FIRST = (  # noqa: SIM905
    "llama bert t5 timm/resnet mixtral vit timm/efficientnet mamba deberta-v2 timm/swin_transformer gpt2 wav2vec2 "
    "bloom timm/convnext gemma2 deepseek_v3 timm/mlp_mixer bart xlnet timm/densenet gptj falcon timm/nfnet rwkv "
    "modernbert timm/mobilevit qwen3_next convbert timm/maxxvit opt mpt timm/xcit longformer gpt_oss timm/resnest"
).split()
"""The least alike."""


def shrunk(name, value):
    if isinstance(value, dict):
        return {key: shrunk(key, item) for key, item in value.items()}
    if name in ("depths", "hidden_sizes", "conv_dim") and isinstance(value, list | tuple):
        return [1 if name == "depths" else WIDTH] * len(value)
    if name in ("layer_types", "mlp_layer_types") and value:
        return value[:1]
    if name in SIZES and type(value) is int and value > 0:
        return min(value, SIZES[name])
    if isinstance(value, float) and ("drop" in str(name) or "jitter" in str(name) or name == "mask_time_prob"):
        return 0.0
    if name == "first_k_dense_replace":
        return 0
    return (
        value % VOCABULARY if str(name).endswith(("token_id", "_index")) and type(value) is int and value > 0 else value
    )


def from_transformers(family):
    """What builds the model, and its keyword arguments."""
    mappings = [getattr(auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in HEADS]
    name = [mapping[family] for mapping in mappings if family in mapping][-1]
    model_type = getattr(transformers, name if isinstance(name, str) else name[0])
    settings = shrunk("", model_type.config_class().to_dict())
    if settings.get("is_encoder_decoder"):
        settings["decoder_start_token_id"] = 0
    # Without a grouped product for float32, the default has a backward pass that branches on data.
    settings["experts_implementation"] = "batched_mm" if model_type._can_set_experts_implementation() else None
    tokens = torch.randint(4, VOCABULARY, (BATCH, LENGTH))
    mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 2]])).long()
    inputs = {
        "pixel_values": {"pixel_values": torch.randn(BATCH, 3, SIDE, SIDE), "labels": torch.arange(BATCH)},
        "input_values": {"input_values": torch.randn(BATCH, 800)},
    }.get(model_type.main_input_name, {"input_ids": tokens, "attention_mask": mask, "labels": tokens})
    return lambda: model_type(model_type.config_class.from_dict(copy.deepcopy(settings))), inputs


def from_timm(family):
    """The family's likely smallest model, cut down in whichever ways it accepts."""
    names = timm.list_models(module=family)
    hints = "test_", "zepto", "atto", "xxs", "femto", "pico", "nano", "tiny", "18", "_s", "b0", "small"
    name = min(names, key=lambda name: next((rank for rank, hint in enumerate(hints) if hint in name), len(hints)))
    options = {"num_classes": 5}

    def build(**more):
        return timm.create_model(name, **options | more)

    def size(**more):
        with torch.device("meta"):
            model = build(**more).eval()
            model(torch.empty(BATCH, 3, SIDE, SIDE))
        return sum(parameter.numel() for parameter in model.parameters())

    cuts = [{"img_size": SIDE}, {"depth": 1}, {"num_blocks": 1}, {"embed_dim": 48}, {"channel_multiplier": 0.25}]
    cuts += [{key: (1,) * count} for key in ("depths", "layers", "block_config", "depth") for count in (4, 3)]
    cuts += [{key: (32,) * count} for key in ("dims", "embed_dims", "channels") for count in (4, 3)]
    cuts += [{"stem_width": 8}, {"stem_size": 8}, {"growth_rate": 4}]
    least = float("inf")
    for cut in [{}, *cuts, {"depth_multiplier": 0.1}, {"width_mult": 0.25}]:
        try:
            count = size(**cut)
        except Exception:
            continue
        if count < least or "img_size" in cut:
            options, least = options | cut, count
    return build, {"x": torch.randn(BATCH, 3, SIDE, SIDE)}


def tiny(family, device):
    torch.manual_seed(0)
    build, inputs = from_timm(family.removeprefix("timm/")) if "/" in family else from_transformers(family)
    with torch.device("meta"):
        if sum(parameter.numel() for parameter in build().parameters()) > MOST_PARAMETERS:
            raise ValueError("it stays too large")
    model = build().train()
    for module in model.modules():
        for name in ("p", "drop_prob"):
            if "Drop" in type(module).__name__ and hasattr(module, name):
                setattr(module, name, 0.0)
    with torch.no_grad():
        for parameter in model.parameters():  # a scale of zero would hide a branch
            parameter += 0.1 * torch.randn_like(parameter)
    return model.to(device), {name: value.to(device) for name, value in inputs.items()}


def results(model, inputs):
    """The loss and the logits, the gradients, and the buffers, each as one vector."""
    output = model(**inputs)
    outputs = [one for one in tree_leaves(output) if isinstance(one, torch.Tensor) and one.requires_grad][:2]
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(outputs[0].sin().sum(), weights, materialize_grads=True)
    parts = [*[[one] for one in outputs], gradients, [*model.buffers(), outputs[0].new_ones(1)]]
    return [torch.cat([one.detach().flatten().double().nan_to_num(1e6, 1, -1) for one in part]) for part in parts]


def prepared(family, device):
    """Raises if the family cannot be built, or cannot run in eager."""
    model, inputs = tiny(family, device)
    nudged = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in nudged.parameters():
            parameter *= 1 + 2**-22 * torch.randn_like(parameter)
    return model, inputs, results(copy.deepcopy(model), inputs), results(nudged, inputs)


def check_family(device, model, inputs, expected, nudged):
    """It may stray about as far as eager does when the weights' last bits change."""
    with fusing(device):
        ours = results(compile(model), inputs)
    for index, (got, wanted, near) in enumerate(zip(ours, expected, nudged, strict=True)):
        error, allowed = (got - wanted).norm(), 1e-5 * wanted.norm() + 10 * (near - wanted).norm()
        assert error <= allowed, f"result {index} is off by {error:.2g} of {wanted.norm():.2g}, over {allowed:.2g}"


def exact_convolutions():
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)


def every_family():
    types = [family for head in HEADS for family in getattr(auto, f"MODEL_FOR_{head}_MAPPING_NAMES")]
    return list(dict.fromkeys([*FIRST, *types, *[f"timm/{module}" for module in timm.list_modules()]]))


def outcome(family, device):
    try:
        case = prepared(family, device)
    except Exception as error:
        return "not built", repr(error)
    try:
        check_family(device, *case)
    except Exception as error:
        return "FAILED", repr(error)
    finally:
        torch.compiler.reset()
    explanation = explain(case[0])
    return "passed", " ".join([str(explanation).splitlines()[0], *explanation.notes[:1]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--device", type=torch.device, default="cpu")
    options, totals = parser.parse_args(), Counter()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    for family in options.families or every_family():
        start = time.monotonic()
        with exact_convolutions():
            verdict, details = outcome(family, options.device)
        totals[verdict] += 1
        print(f"{verdict:<10}{family:<28}{time.monotonic() - start:4.0f} s  {details[:300]}", flush=True)
    print(dict(totals))
    return bool(totals["FAILED"])


if __name__ == "__main__":
    raise SystemExit(main())
