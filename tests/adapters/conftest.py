import json

import peft
import pytest
import torch
import transformers

from snugllm.lora.request import LoRARequest


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """`trained(base, seed, **lora_config)` is a request for a random adapter, and peft's model."""
    made = {}

    def adapter_of(base, seed=0, kind="AutoModelForCausalLM", **settings):
        key = json.dumps([str(base), seed, kind, settings])
        if key not in made:
            torch.manual_seed(seed)
            config = peft.LoraConfig(**{"r": 16, "target_modules": "all-linear"} | settings)
            model = getattr(transformers, kind).from_pretrained(base, dtype=torch.float32)
            model = peft.get_peft_model(model, config).eval()
            for name, weight in model.named_parameters():
                if "lora_B" in name:
                    weight.data.normal_(0, 0.05)
            folder = tmp_path_factory.mktemp("adapter")
            model.save_pretrained(folder)
            made[key] = LoRARequest("tuned", 1, str(folder)), model
        return made[key]

    return adapter_of
