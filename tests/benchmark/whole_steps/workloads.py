"""The table of workloads. Importing it loads no model library."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tests.benchmark.whole_steps import graphs_and_policies, language, research_gpt, vision
from tests.benchmark.whole_steps.steps import Step


@dataclass(frozen=True)
class Workload:
    make: Callable[[bool], Step]  # make(small), on the default device
    gigabytes: float  # an estimate of eager's peak, which decides how many first steps run side by side
    compiles: bool = True  # False where shapes follow the data, or the step is not a call of the model
    seeds: int = 1  # the checked losses are means over this many, where dropout alone moves one by several percent

    def build(self, device, small=False) -> Step:
        """The same weights and batch every time. Call it outside any block."""
        torch.manual_seed(0)
        with torch.device(device):
            return self.make(small)


WORKLOADS = {
    "resnet50": Workload(vision.resnet50, 7),
    "resnet50_nchw": Workload(vision.resnet50_nchw, 7),
    "segmentation": Workload(vision.segmentation, 9),
    "deit_amp": Workload(vision.deit_amp, 10),
    "qwen3_sft": Workload(language.qwen3_sft, 28),
    "llama_lora": Workload(language.llama_lora, 14),
    "t5": Workload(language.t5, 18),
    "research_gpt": Workload(research_gpt.research_gpt, 16),
    "dit": Workload(vision.dit, 12),
    "sd_unet": Workload(vision.sd_unet, 5),
    "gnn": Workload(graphs_and_policies.gnn, 11),
    "bert_finetune": Workload(language.bert_finetune, 4, seeds=8),
    "ppo": Workload(graphs_and_policies.ppo, 0.2),
    "detection": Workload(vision.detection, 6, compiles=False),
    "sampling": Workload(language.sampling, 3, compiles=False),
}

LIBRARIES = ("transformers", "timm", "diffusers", "peft", "torch_geometric", "torchvision")
