"""Finds a model's safetensors files, or says what it has in their place."""

import re

from snugllm.config import ModelConfig
from snugllm.config.files import read_json
from snugllm.errors import ModelError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_VLLM_SHARD = re.compile(r"model-(rank-\d+|pp-\d+-tp-\d+)-part-\d+\.safetensors")
_NUMBERED = re.compile(r"(.*)-\d+-of-(\d+)\.safetensors")
_PICKLE = re.compile(r"(?!training_args).*\.(bin|pt|pth|ckpt)")
_ADAPTER = "adapter_model.safetensors"


def locate(config: ModelConfig) -> tuple[dict[str, str], list[str]]:
    """The index, from tensor name to file name, or else the files whose headers stand for one."""
    path = config.files.first(SINGLE, INDEX)
    if path is None:
        return {}, _unindexed_files(config, config.files.names())
    if path.name == SINGLE:
        return {}, [SINGLE]
    index = read_json(path).get("weight_map")
    if not (index and isinstance(index, dict) and all(isinstance(v, str) for v in index.values())):
        raise ModelError(f"{path} has no usable weight_map. Fetch it again.")
    # Shards saved by vLLM come with a copy of the original index.
    if config.files.is_local and not all(map(config.files.path, set(index.values()))):
        _refuse_vllm_shards(config.name, config.files.names())
    return index, []


def _unindexed_files(config: ModelConfig, names: list[str]) -> list[str]:
    model = config.name
    _refuse_vllm_shards(model, names)
    found = [name for name in names if name.endswith(".safetensors") and name != _ADAPTER]
    if len(found) == 1 and not _NUMBERED.fullmatch(found[0]):
        return found
    if found:
        return _numbered_files(model, found)
    if pickles := [name for name in names if _PICKLE.fullmatch(name)]:
        raise ModelError(
            f"{model} has only pickled weights ({pickles[0]}), which can run code and are never "
            "loaded. Use a revision with safetensors, or load the model in transformers and "
            "write it out with save_pretrained()."
        )
    if ggufs := [name for name in names if name.endswith(".gguf")]:
        raise ModelError(f"{model} has only GGUF weights. Name the file, as in {model}/{ggufs[0]}.")
    if _ADAPTER in names:
        raise ModelError(
            f"{model} is an adapter ({_ADAPTER}). Merge it into its base model and load that."
        )
    raise ModelError(
        f"{model} has no weights: neither {SINGLE} nor {INDEX} was found. "
        f"{config.files.missing_file_advice()} load_format='dummy' runs on random weights."
    )


def _numbered_files(model: str, found: list[str]) -> list[str]:
    matches = [match for name in found if (match := _NUMBERED.fullmatch(name))]
    if len({match.groups() for match in matches}) != 1:
        raise ModelError(
            f"{model} has several weight files ({', '.join(found[:4])}) and no {INDEX}. "
            f"Add the index, or rename the right file to {SINGLE}."
        )
    stem, total = matches[0].groups()
    for number in range(1, int(total) + 1):
        if (name := f"{stem}-{number:0{len(total)}}-of-{total}.safetensors") not in found:
            raise ModelError(f"The weight file {name} of {model} is missing. Fetch it again.")
    return [match.string for match in matches]


def _refuse_vllm_shards(model: str, names: list[str]) -> None:
    if shards := [name for name in names if _VLLM_SHARD.fullmatch(name)]:
        raise ModelError(
            f"{model} holds sharded state written by vLLM ({shards[0]}), which is tied to its "
            "kernels. Load the original model, or shard that with `snugllm shard`."
        )
