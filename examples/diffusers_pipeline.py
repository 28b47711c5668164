"""Draw images with a Stable Diffusion pipeline. The weights and the prompts' embeddings are random."""

import argparse
import time

import diffusers
import numpy
import torch

import xpu_extension

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200, help="denoising steps, at most 999")
parser.add_argument("--plain", action="store_true", help="leave out the xpu_extension line")
parser.add_argument("--tiny", action="store_true", help="a size that needs no GPU")
options = parser.parse_args()
device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
torch.manual_seed(0)

# At full size these are the shapes of Stable Diffusion 1.5, on 4 images of 512x512.
batch, side, text_width, vae_widths = (1, 8, 8, [32]) if options.tiny else (4, 64, 768, [128, 256, 512, 512])
tiny_unet = {
    "block_out_channels": [8],
    "down_block_types": ["DownBlock2D"],
    "mid_block_type": None,
    "up_block_types": ["UpBlock2D"],
    "layers_per_block": 1,
    "norm_num_groups": 2,
}
with torch.device(device):
    unet = diffusers.UNet2DConditionModel(side, cross_attention_dim=text_width, **(tiny_unet if options.tiny else {}))
    vae = diffusers.AutoencoderKL(
        block_out_channels=vae_widths,
        down_block_types=["DownEncoderBlock2D"] * len(vae_widths),
        up_block_types=["UpDecoderBlock2D"] * len(vae_widths),
        layers_per_block=1 if options.tiny else 2,
    )
scheduler = diffusers.DDIMScheduler(beta_start=0.00085, beta_end=0.012, steps_offset=1, clip_sample=False)
unused = dict.fromkeys(["text_encoder", "tokenizer", "safety_checker", "feature_extractor"])
pipeline = diffusers.StableDiffusionPipeline(
    vae=vae.eval(), unet=unet.eval(), scheduler=scheduler, requires_safety_checker=False, **unused
).to(dtype=dtype)

if not options.plain:
    xpu_extension.compile(pipeline.unet)  # it runs at every step; the rest runs once an image


def note_time(pipeline: object, step: int, timestep: int, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    times.append(time.perf_counter())
    return tensors


prompts, negative_prompts = torch.randn(2, batch, 77, text_width, device=device, dtype=dtype)
times = [time.perf_counter()]
images = pipeline(
    prompt_embeds=prompts,
    negative_prompt_embeds=negative_prompts,
    num_inference_steps=options.steps,
    output_type="pt",
    callback_on_step_end=note_time,
).images

seconds = numpy.diff(times)
print(f"{len(images)} images, first step {seconds[0]:.1f} s, median step {1e3 * numpy.median(seconds):.1f} ms")
