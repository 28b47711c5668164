"""The workloads on models from transformers. Each builds on the default device, at full size or `small`."""

import functools

import torch

from tests.benchmark.whole_steps.steps import FUSED_ADAMW, Sampling, Training, library

SMALL_DECODER = {
    "vocab_size": 67,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
}


def _decoder(family, small, **sizes):
    model = getattr(library("transformers"), f"{family}ForCausalLM")
    return model(model.config_class(tie_word_embeddings=True, **(SMALL_DECODER if small else sizes))).bfloat16()


def _qwen3(small):
    sizes = {"vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 14}
    return _decoder("Qwen3", small, **sizes, num_attention_heads=16, num_key_value_heads=8, head_dim=128)


def _next_token_training(model, batch, small, autocast):
    tokens = torch.randint(model.config.vocab_size, (1, 8) if small else (batch, 2048))

    def loss(model):
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    return Training(model, loss, optimizer=FUSED_ADAMW, autocast=autocast, clip=True)


def qwen3_sft(small):
    return _next_token_training(_qwen3(small), 4, small, autocast=False)


def llama_lora(small):
    peft = library("peft")
    sizes = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8}
    base = _decoder("Llama", small, **sizes, num_attention_heads=32, num_key_value_heads=8)
    base.gradient_checkpointing_enable({"use_reentrant": False})
    adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    return _next_token_training(peft.get_peft_model(base, adapters), 3, small, autocast=True)


def sampling(small):
    model = _qwen3(small).eval()
    return Sampling(model, torch.randint(60 if small else 99, (1, 4) if small else (8, 200)), 2 if small else 12)


def t5(small):
    transformers = library("transformers")
    sizes = {"d_model": 768, "d_ff": 2048, "num_heads": 12, "num_layers": 6}
    if small:
        sizes = {"d_model": 16, "d_ff": 32, "num_heads": 2, "num_layers": 1, "vocab_size": 67}
    config = transformers.T5Config(feed_forward_proj="gated-gelu", decoder_start_token_id=0, **sizes)
    source, target = (torch.randint(67, (1, 8)) if small else torch.randint(32000, (24, n)) for n in (512, 128))

    def loss(model):
        return model(input_ids=source, labels=target, use_cache=False).loss

    return Training(transformers.T5ForConditionalGeneration(config), loss, optimizer=FUSED_ADAMW, clip=True)


def bert_finetune(small):
    transformers = library("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**(sizes if small else {})))
    batch, lengths = (2, (5, 13, 9)) if small else (32, (57, 131, 96))
    labels = torch.randint(2, (batch,))

    def loss(tokens, model):
        return model(input_ids=tokens, labels=labels).loss

    losses = [functools.partial(loss, torch.randint(999, (batch, length))) for length in lengths]
    return Training(model, *losses, optimizer=FUSED_ADAMW, clip=True)
