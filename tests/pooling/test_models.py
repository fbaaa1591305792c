"""Each family and each way to pool, against sentence-transformers and transformers."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize

from snugllm import PoolingParams, plan
from snugllm.errors import ModelError, StepError
from snugllm.lora.request import LoRARequest
from tests.pooling.texts import MIXED, TRUNCATE, embed, score, start, texts

BACKENDS = ("native", "torch")
GEMMA = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("architecture", "mode", "settings"),
    [
        ("BertModel", "cls", {}),
        ("XLMRobertaModel", "mean", {}),
        ("Qwen3Model", "lasttoken", {}),
        ("MistralModel", "weightedmean", {"sliding_window": 20}),
        ("Gemma3TextModel", "mean", GEMMA | {"use_bidirectional_attention": True}),
    ],
)
def test_a_family_embeds_as_in_sentence_transformers(plain, embedder, architecture, mode, settings):
    folder, _ = embedder(plain(architecture, **settings), mode, Normalize())
    prompts = [*MIXED, "RoBERTa skips <pad> when it counts"]
    expected = SentenceTransformer(str(folder), device="cpu").encode(prompts, batch_size=1)
    for backend in BACKENDS:
        with start(folder, backend=backend) as llm:
            assert_allclose(embed(llm, prompts), expected, atol=2e-5)


def test_qwen3_embedding_is_found_in_its_published_layout(plain, embedder):
    """It names a causal model, and has the tensors of a bare one."""
    folder, oracle = embedder(plain("Qwen3Model"), "lasttoken", Normalize())
    with start(folder, hf_overrides={"architectures": ["Qwen3ForCausalLM"]}) as llm:
        assert_allclose(embed(llm), oracle.encode(MIXED), atol=2e-5)


def test_a_causal_model_pools_its_last_token_when_asked(plain):
    folder = plain("LlamaForCausalLM")
    expected = SentenceTransformer(str(folder), device="cpu").encode(
        MIXED, normalize_embeddings=True
    )
    with start(folder, runner="pooling") as llm:
        assert_allclose(embed(llm), expected, atol=2e-5)


def test_joined_modes_a_prompt_and_dense_layers_follow_the_files(plain, embedder):
    modes = ("max", "mean_sqrt_len_tokens", "cls", "weightedmean", "lasttoken", "mean")
    stages = Dense(6 * 64, 40), Dense(40, 20, False, torch.nn.Identity())
    prompts = {"prompts": {"query": "Look for: "}, "default_prompt_name": "query"}
    folder, oracle = embedder(plain("BertModel"), modes, *stages, include_prompt=False, **prompts)
    with start(folder) as llm:
        assert_allclose(embed(llm), oracle.encode(MIXED), atol=5e-5)
        assert_allclose(
            embed(llm, pooling_params=PoolingParams(dimensions=8, use_activation=True)),
            oracle.encode(MIXED, truncate_dim=8, normalize_embeddings=True),
            atol=2e-4,
        )


def test_older_files_give_the_length_the_case_and_the_modes(plain, embedder):
    folder, _ = embedder(plain("BertModel"), "mean")
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    for name, content in {
        "1_Pooling/config.json": {"word_embedding_dimension": 64, **flags},
        "sentence_bert_config.json": {"max_seq_length": 24, "do_lower_case": True},
    }.items():
        (folder / name).write_text(json.dumps(content))
    expected = SentenceTransformer(str(folder), device="cpu").encode(MIXED)
    with start(folder) as llm:
        assert llm.memory_plan.max_model_len == 24
        assert_allclose(embed(llm, **TRUNCATE), expected, atol=2e-5)


def test_pooler_config_replaces_the_files(plain, embedder):
    folder, oracle = embedder(plain("BertModel"), "mean", Normalize())
    rows = [each.numpy() for each in oracle.encode(MIXED, output_value="token_embeddings")]
    with start(folder, pooler_config={"pooling_type": "CLS", "use_activation": False}) as llm:
        assert_allclose(embed(llm), [each[0] for each in rows], atol=2e-5)
        for found, expected in zip(
            llm.encode(MIXED, pooling_task="token_embed"), rows, strict=True
        ):
            assert_allclose(found.outputs.data, expected, atol=2e-5)


def test_token_embeddings_score_by_late_interaction(plain):
    with start(plain("BertModel"), pooler_config={"task": "token_embed"}) as llm:
        query, *documents = (each.outputs.data for each in llm.encode(MIXED[1:]))
        expected = [(query @ each.T).max(1).sum() for each in documents]
        assert_allclose(score(llm, MIXED[1], MIXED[2:]), expected, rtol=1e-5)


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta", "Qwen3"])
def test_a_reranker_scores_as_a_cross_encoder_does(plain, family):
    folder = plain(f"{family}ForSequenceClassification", num_labels=1)
    queries, documents = texts([3, 200, 4, 150, 30]), texts([40, 5, 300, 180, 30], seed=1)
    oracle = CrossEncoder(str(folder), device="cpu", max_length=399)
    expected = oracle.predict(list(zip(queries, documents, strict=True)), batch_size=1)
    for backend in BACKENDS:
        with start(folder, backend=backend) as llm:
            cut = {"tokenization_kwargs": {"truncate_prompt_tokens": 399}}
            assert_allclose(score(llm, queries, documents, **cut), expected, atol=2e-5)


@pytest.mark.parametrize("kind", ["SequenceClassification", "TokenClassification"])
def test_a_classifier_gives_the_probabilities_of_transformers(plain, kind):
    folder = plain(f"BertFor{kind}", num_labels=3)
    oracle = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder)
    with start(folder) as llm:
        for found in llm.encode(MIXED):
            expected = oracle(torch.tensor([found.prompt_token_ids])).logits[0].softmax(-1)
            assert_allclose(found.outputs.data, expected.detach(), atol=2e-5)
        if kind == "SequenceClassification":
            assert_allclose(llm.classify(MIXED[-1])[0].outputs.probs, expected.detach(), atol=2e-5)


@pytest.mark.parametrize("architecture", ["BertModel", "Qwen3Model"])
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_vector_has_the_same_bits_however_it_is_packed(plain, architecture, quantization):
    with start(plain(architecture), quantization=quantization, num_threads=2) as llm:
        together = embed(llm)
    with start(plain(architecture), quantization=quantization, max_num_seqs=1) as llm:
        assert np.array_equal(embed(llm), together)


def test_a_packed_embedder_keeps_its_stages(plain, embedder, tmp_path):
    prompts = {"prompts": {"query": "Look for: "}, "default_prompt_name": "query"}
    folder, _ = embedder(plain("BertModel"), "cls", Dense(64, 40), Normalize(), **prompts)
    with start(folder, quantization="int8") as llm:
        expected = embed(llm)
        for overwrite in (False, True):
            llm.save_sharded_state(tmp_path / "packed", overwrite=overwrite)
    shutil.rmtree(folder)
    with start(tmp_path / "packed") as llm:
        assert np.array_equal(embed(llm), expected)


def test_a_packed_encoder_keeps_its_dtype(plain, tmp_path):
    with start(plain("BertModel"), dtype="bfloat16") as llm:
        expected = embed(llm)
        llm.save_sharded_state(tmp_path / "packed")
    with start(tmp_path / "packed", dtype="auto") as llm:
        assert np.array_equal(embed(llm), expected)


def test_damage_to_a_paged_encoder_names_its_cure(plain, tmp_path):
    folder, paged = tmp_path / "packed", {"weight_paging": "all", "max_model_len": 256}
    with start(plain("BertModel", hidden_size=512, intermediate_size=4096)) as llm:
        llm.save_sharded_state(folder)
    least = plan(str(folder), device="cpu", **paged).start_bytes
    with start(folder, memory_budget=least, **paged) as llm:
        path = folder / "rank-0-part-0.weights"
        path.write_bytes(bytes(path.stat().st_size))
        with pytest.raises(StepError, match=r"fails its checksum. Copy the folder again"):
            llm.embed("cat")


def test_two_ranks_give_the_scores_of_one(plain):
    folder = plain("BertForSequenceClassification", num_labels=1)
    with start(folder) as one, start(folder, tensor_parallel_size=2) as two:
        assert_allclose(score(two, "cat", MIXED), score(one, "cat", MIXED), atol=1e-5)


def test_what_cannot_be_followed_is_refused_by_name(plain, embedder, tmp_path):
    folder, _ = embedder(plain("BertModel"), "mean")
    stages = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*stages, {"type": "x.LSTM", "path": "2"}]))
    with pytest.raises(ModelError, match="LSTM"):
        start(folder)
    with pytest.raises(ModelError, match="position_embedding_type"):
        start(plain("BertModel"), hf_overrides={"position_embedding_type": "relative_key"})
    weights = shutil.copytree(plain("BertModel"), tmp_path / "copy") / "model.safetensors"
    save_file(load_file(weights) | {"linear.weight": np.zeros((4, 64), np.float32)}, weights)
    with pytest.raises(ModelError, match=r"unexpected tensor linear\.weight"):
        start(weights.parent)


def test_an_encoder_takes_an_adapter_that_covers_its_unused_pooler(plain, tmp_path):
    folder, config = plain("BertModel"), {"target_modules": "all-linear"}
    bare = transformers.AutoModel.from_pretrained(folder)
    oracle = peft.get_peft_model(bare, peft.LoraConfig(init_lora_weights=False, **config)).eval()
    oracle.save_pretrained(tmp_path)
    options = {"pooling_task": "token_embed", "pooling_params": PoolingParams(use_activation=False)}
    for backend in BACKENDS:
        with start(folder, backend=backend, enable_lora=True) as llm:
            for found in llm.encode(MIXED, lora_request=LoRARequest("a", 1, tmp_path), **options):
                expected = oracle(torch.tensor([found.prompt_token_ids])).last_hidden_state[0]
                assert_allclose(found.outputs.data, expected.detach(), atol=5e-5)
            adapters = [LoRARequest("a", 1, tmp_path), None]
            apart = [embed(llm, MIXED[i::2], lora_request=it) for i, it in enumerate(adapters)]
            mixed = embed(llm, lora_request=adapters * 4)
            assert_allclose([mixed[0::2], mixed[1::2]], apart, atol=1e-6)
