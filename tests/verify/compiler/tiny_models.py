"""A tiny model of a family, with inputs for it. A family is a model type of transformers, or "timm/" and a module."""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from tests.model_libraries import timm, transformers

auto = transformers.models.auto.modeling_auto

BATCH, LENGTH, WIDTH, VOCABULARY, SIDE = 2, 8, 16, 40, 32
MOST_PARAMETERS = 16_000_000
DEPTHS = "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers"
SMALL = {
    1: f"{DEPTHS} num_encoder_layers depth n_group topk_group n_groups n_shared_experts layers_per_block "
    "mamba_n_groups num_codebooks",
    2: "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_kv_heads num_experts_per_tok moe_topk linear_num_key_heads linear_num_value_heads",
    4: "num_experts num_local_experts n_routed_experts state_size rotary_dim qk_rope_head_dim qk_nope_head_dim "
    "chunk_size num_conv_pos_embeddings num_conv_pos_embedding_groups mamba_d_state mamba_chunk_size mamba_n_heads "
    "num_queries",
    8: "head_dim d_kv d_head v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim linear_value_head_dim "
    "mamba_d_head max_source_positions",
    WIDTH: "hidden_size d_model n_embd dim emb_dim embed_dim embedding_size word_embed_proj_dim intermediate_size "
    "ffn_dim d_ff n_inner d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size ffn_hidden_size "
    "shared_expert_intermediate_size pooler_hidden_size attention_hidden_size projection_dim output_hidden_size "
    "mlp_dim out_hidden_size intermediate_size_mlp",
    SIDE: "image_size mamba_d_ssm",
    VOCABULARY: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size "
    "vocab_size_per_layer_input",
    64: "max_position_embeddings n_positions",
}
SIZES = {name: size for size, names in SMALL.items() for name in names.split()}
FOR_EACH_STAGE = {"depths": 1, "hidden_sizes": WIDTH, "conv_dim": WIDTH, "num_heads": 2, "num_attention_heads": 2}
DERIVED = "out_features", "out_indices", "stage_names", "per_layer_config", "qk_head_dim"
LAYER_LISTS = "layer_types", "layers_block_type"
MAPPINGS = [
    getattr(auto, f"MODEL_{head}MAPPING_NAMES")
    for head in ("FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_CAUSAL_LM_", "FOR_MASKED_LM_", "FOR_IMAGE_CLASSIFICATION_", "")
]


class Tiny(NamedTuple):
    model: nn.Module
    inputs: Callable[[int, int], dict]
    """Keyword arguments, for a batch size and a length."""


def every_family():
    return [*dict.fromkeys(itertools.chain(*MAPPINGS)), *[f"timm/{module}" for module in timm.list_modules()]]


def _shrunk(name, value):
    if isinstance(value, dict):
        return _consistent({key: _shrunk(key, item) for key, item in value.items() if key not in DERIVED})
    if name in FOR_EACH_STAGE and isinstance(value, list | tuple):
        return [FOR_EACH_STAGE[name]] * len(value)
    if name in SIZES and type(value) is int and value > 0:
        return min(value, SIZES[name])
    if isinstance(value, float) and ("drop" in str(name) or "jitter" in str(name) or name == "mask_time_prob"):
        return 0.0
    if name in ("first_k_dense_replace", "num_kv_shared_layers"):
        return 0
    is_token = str(name).endswith(("token_id", "_index")) and type(value) is int and value > 0
    return value % VOCABULARY if is_token else value


def _consistent(settings):
    """With one layer of each kind."""
    if "qk_rope_head_dim" in settings and "head_dim" in settings:
        settings["head_dim"] = settings["qk_rope_head_dim"]
    kinds = {name: list(dict.fromkeys(settings[name])) for name in LAYER_LISTS if settings.get(name)}
    depth = max(map(len, kinds.values()), default=1)
    depths = {name: depth for name in DEPTHS.split() if kinds and name in settings}
    dense = {"mlp_layer_types": settings["mlp_layer_types"][-depth:]} if settings.get("mlp_layer_types") else {}
    return settings | kinds | depths | dense


def _setting(settings, name, default):
    """The first of that name, at any depth."""
    inner = (_setting(value, name, None) for value in settings.values() if isinstance(value, dict))
    return settings.get(name) or next(filter(None, inner), default)


def _makers(settings):
    """For each kind of input, its likely forms."""
    channels, side = _setting(settings, "num_channels", 3), _setting(settings, "image_size", 2 * SIDE)
    image = channels, *(side if isinstance(side, list | tuple) else (side, side))
    frames, bands = _setting(settings, "num_frames", 2), _setting(settings, "num_mel_bins", 80)

    def text(batch, length):
        tokens = torch.randint(4, VOCABULARY, (batch, length))
        mask = torch.arange(length) >= torch.arange(batch)[:, None] % 2 * 2
        return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens}

    def filled(name, *shape):
        return lambda batch, length: {name: torch.randn(batch, *[size or 100 * length for size in shape])}

    return {
        "input_ids": [text],
        "pixel_values": [filled("pixel_values", *image), filled("pixel_values", frames, *image)],
        "input_values": [filled("input_values", None), filled("input_values", 1, None)],
        "input_features": [filled("input_features", *shape) for shape in ((bands, 16), (16, bands), (16, 160))],
    }


def _from_transformers(family):
    """Yields what may build the model, with what may be its inputs."""
    name = next(mapping[family] for mapping in MAPPINGS if family in mapping)
    model_type = getattr(transformers, name if isinstance(name, str) else name[0])
    settings = _shrunk("", model_type.config_class().to_dict())
    # Without a grouped product for float32, the default has a backward pass that branches on data.
    settings["experts_implementation"] = "batched_mm" if model_type._can_set_experts_implementation() else None
    if settings.get("is_encoder_decoder"):
        settings["decoder_start_token_id"] = 0
    taken = inspect.signature(model_type.forward).parameters

    def inputs(makers, batch, length):
        given = {key: value for make in makers for key, value in make(batch, length).items()}
        given["decoder_input_ids"] = torch.randint(4, VOCABULARY, (batch, length))
        return {key: value for key, value in given.items() if key in taken}

    def built_with(change):
        return model_type(model_type.config_class.from_dict(copy.deepcopy(settings | change)))

    forms = [[*own, lambda *sizes: {}] for kind, own in _makers(settings).items() if kind in taken]
    # Some families need a second layer, and some hybrids have no cache unless both kinds of layer are there.
    for change in {}, {"use_cache": False}, {"num_hidden_layers": 2}:
        build = functools.partial(built_with, change)
        for makers in itertools.product(*forms):
            yield build, functools.partial(inputs, makers)


def _from_timm(family):
    """The family's likely smallest model, cut down in whichever ways it accepts."""
    hints = "test_", "zepto", "atto", "xxs", "femto", "pico", "nano", "tiny", "18", "_s", "b0", "small"
    names = timm.list_models(module=family)
    name = min(names, key=lambda name: next((rank for rank, hint in enumerate(hints) if hint in name), len(hints)))
    for side in (SIDE, 2 * SIDE, 224):
        options, least = {"num_classes": 5}, float("inf")
        cuts = [{}, {"img_size": side}, {"depth": 1}, {"num_blocks": 1}, {"embed_dim": 48}]
        cuts += [{key: (1,) * count} for key in ("depths", "layers", "block_config", "depth") for count in (4, 3)]
        cuts += [{key: (32,) * count} for key in ("dims", "embed_dims", "channels") for count in (4, 3)]
        cuts += [{"stem_width": 8}, {"stem_size": 8}, {"growth_rate": 4}, {"channel_multiplier": 0.25}]
        for cut in [*cuts, {"depth_multiplier": 0.1}, {"width_mult": 0.25}]:
            try:
                with torch.device("meta"):
                    model = timm.create_model(name, **options | cut).eval()
                    model(torch.empty(BATCH, 3, side, side))
            except Exception:
                continue
            if (count := _size(model)) < least or "img_size" in cut:
                options, least = options | cut, count
        yield (
            functools.partial(timm.create_model, name, **options),
            lambda batch, length, side=side: {"x": torch.randn(batch, 3, side, side)},
        )


def _size(model):
    return sum(parameter.numel() for parameter in model.parameters())


def _built(build):
    with torch.device("meta"):
        if (count := _size(build())) > MOST_PARAMETERS:
            raise MemoryError(f"it keeps {count} parameters")
    model = build().train()
    for module in model.modules():
        for name in ("p", "drop_prob"):
            if "Drop" in type(module).__name__ and hasattr(module, name):
                setattr(module, name, 0.0)
        if isinstance(getattr(module, "drop_rate", None), float):  # for a call of F.dropout
            module.drop_rate = 0.0
    with torch.no_grad():
        for parameter in model.parameters():  # a scale of zero would hide a branch
            if parameter.is_floating_point():
                spread = min(0.1, (len(parameter) / parameter.numel()) ** 0.5) if parameter.dim() > 1 else 0.1
                parameter += spread * torch.randn_like(parameter)
    return model


def tiny(family, device):
    """Raises the first error if no guess runs in eager. The guesses run on the CPU, which survives a bad index."""
    torch.manual_seed(0)
    errors, built = [], functools.cache(_built)
    for build, inputs in _from_timm(family.removeprefix("timm/")) if "/" in family else _from_transformers(family):
        try:
            built(build)(**inputs(BATCH, LENGTH))
        except MemoryError:
            raise
        except Exception as error:
            errors.append(error)
            continue
        return Tiny(built(build).to(device), functools.partial(_on, device, inputs))
    raise errors[0]


def _on(device, inputs, batch, length):
    return {name: value.to(device) for name, value in inputs(batch, length).items()}
