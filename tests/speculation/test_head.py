"""The prediction head's drafts, against transformers' own layers on the same weights."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from snugllm import SamplingParams
from snugllm.engine.speculation.head import HeadDrafter


def reference_drafts(model, weights, token_ids, count):
    body = model.model
    index = body.config.layer_types.index("full_attention")
    layer = type(body.layers[index])(body.config, index).eval()
    layer.load_state_dict({name: weights[f"mtp.layers.0.{name}"] for name in layer.state_dict()})

    def norm(name, x):
        gain = 1 + weights[f"mtp.{name}.weight"]
        return torch.nn.functional.rms_norm(x, gain.shape, gain, body.config.rms_norm_eps)

    hidden = body(torch.tensor([token_ids[:-1]])).last_hidden_state
    hidden, token_ids = torch.cat([hidden[:, :1] * 0, hidden], 1), list(token_ids)
    for _ in range(count):
        embedded = norm("pre_fc_norm_embedding", body.embed_tokens(torch.tensor([token_ids])))
        x = (
            torch.cat([embedded, norm("pre_fc_norm_hidden", hidden)], 2)
            @ weights["mtp.fc.weight"].T
        )
        table = body.rotary_emb(x, torch.arange(len(token_ids)).expand(3, 1, -1))
        mask = torch.full((1, 1, len(token_ids), len(token_ids)), -torch.inf).triu(1)
        last = norm("norm", layer(x, position_embeddings=table, attention_mask=mask))[:, -1:]
        hidden = torch.cat([hidden, last], 1)
        token_ids.append(int(model.lm_head(last).argmax()))
    return token_ids[-count:]


@pytest.mark.parametrize("backend", ["native", "torch"])
@torch.no_grad()
def test_drafts_after_a_chunked_and_a_cached_prompt(
    start, tiny, prompts, eager, monkeypatch, backend
):
    folder, seen, fill = tiny("qwen3_5_text", mtp_num_hidden_layers=1), [], HeadDrafter.fill

    def record(self, batch, tracks):
        fill(self, batch, tracks)
        for each in tracks.values():
            seen.append(([*each.settings.prompt_token_ids.tolist(), *each.output], each.drafts))

    monkeypatch.setattr(HeadDrafter, "fill", record)
    sizes = {"max_num_batched_tokens": 24, "max_num_seqs": 2}
    llm = start(folder, dtype="float32", backend=backend, spec_method="mtp", **sizes)
    for _ in range(2):
        outputs = llm.generate(prompts[3:5], SamplingParams(temperature=0, max_tokens=5))
    assert outputs[1].num_cached_tokens and max(len(drafts) for _, drafts in seen) > 1
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    weights = load_file(folder / "model.safetensors")
    for token_ids, drafts in seen:
        assert not drafts or drafts == reference_drafts(model, weights, token_ids, len(drafts))
