"""transformers in float32, which says what each family should compute."""

import numpy as np
import torch
import transformers

import snugllm

NUM_NEW_TOKENS = 6


def reference_model(folder, kind=transformers.AutoModelForCausalLM):
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.eval()


def reference_processor(folder):
    """With Pillow's resizing, which the models were trained with. torchvision rounds otherwise."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(
        folder, backend="pil"
    )
    if "video_sampling" in getattr(processor, "video_processor", processor).__dict__:
        # transformers overwrites the checkpoint's size for frames with its size for pictures.
        processor.video_processor.size = processor.video_processor.max_image_size
    return processor


def engine(folder, **arguments):
    """Steps are short, so that prompts and media spans cross chunks."""
    sizes = {"max_model_len": 448, "max_num_seqs": 2, "max_num_batched_tokens": 48}
    return snugllm.LLM(str(folder), **{"dtype": "float32", "device": "cpu", **sizes, **arguments})


def greedy(llm, prompt, max_tokens=NUM_NEW_TOKENS, **params):
    params = {"logprobs": 5, "ignore_eos": True, **params}
    sampling = snugllm.SamplingParams(temperature=0, max_tokens=max_tokens, **params)
    return llm.generate(prompt, sampling, use_tqdm=False)[0]


def reference_logprobs(model, output, ids_name="input_ids", **inputs):
    """Row `i` scores token `i + 1` of the prompt and the answer, from one uncached pass."""
    ids = torch.tensor([[*output.prompt_token_ids, *output.outputs[0].token_ids][:-1]])
    for name in ("token_type_ids", "mm_token_type_ids"):
        if name in inputs:
            missing = ids.shape[1] - inputs[name].shape[1]
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, missing))
    inputs.pop("attention_mask", None)
    with torch.no_grad():
        logits = model(**{**inputs, ids_name: ids}, use_cache=False).logits
    return logits[0].float().log_softmax(-1).numpy()


def largest_error(output, expected):
    """Over every logprob that the output reports, those of the prompt included."""
    answer = output.outputs[0].logprobs
    rows = [*(output.prompt_logprobs or [None])[1:], *answer]
    return max(
        abs(entry.logprob - row[token])
        for reported, row in zip(rows, expected[-len(rows) :], strict=True)
        for token, entry in reported.items()
    )


def assert_agrees(output, expected, tolerance=1e-3):
    tokens = list(output.outputs[0].token_ids)
    wanted = np.argmax(expected[-len(tokens) :], axis=1).tolist()
    assert tokens == wanted, f"greedy tokens {tokens} differ from {wanted}"
    error = largest_error(output, expected)
    assert error < tolerance, f"a logprob is off by {error}"
