"""Models that read their input through a chat template, and rerankers that answer yes or no."""

import contextlib
import shutil

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.cross_encoder.modules import LogitScore

from snugllm.errors import ModelError, RequestError
from tests.checkpoints.tokenizer import CHATML
from tests.pooling.texts import MIXED, TRUNCATE, embed, score, start, texts
from tests.server.servers import ThreadServer, assert_error

ASKING = (
    "<s>{{ instruction | default('Judge') }}"
    "{% for message in messages %} {{ message.role }}: {{ message.content }}{% endfor %}</s> Yes?"
)
OVERRIDES = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["no", "es"],
    "is_original_qwen3_reranker": True,
}
AS_IT_IS = {"add_special_tokens": False}


def with_template(source, folder, template):
    shutil.copytree(source, folder)
    (folder / "chat_template.jinja").write_text(template)
    return folder


def answer_logits(folder, outputs, tokens):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = transformers.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(tokens)
    with torch.no_grad():
        rows = [oracle(torch.tensor([each.prompt_token_ids])).logits[0, -1] for each in outputs]
    return torch.stack(rows)[:, ids]


@pytest.mark.parametrize(
    ("tied", "engine_args"),
    [(True, {}), (False, {"backend": "torch"}), (False, {"tensor_parallel_size": 2})],
)
def test_vllms_overrides_make_a_language_model_a_reranker(plain, tied, engine_args):
    folder = plain("Qwen3ForCausalLM", tie_word_embeddings=tied)
    with start(folder, hf_overrides=OVERRIDES, **engine_args) as llm:
        found = llm.score("cat", MIXED, chat_template=ASKING, tokenization_kwargs=AS_IT_IS)
        text = llm.get_tokenizer().decode(found[2].prompt_token_ids)
    assert text == f"<s>Judge query: cat document: {MIXED[2]}</s> Yes?"
    expected = answer_logits(folder, found, ["no", "es"]).softmax(-1)[:, 1]
    assert_allclose([each.outputs.score for each in found], expected, atol=2e-5)


def test_tokens_may_be_labels_and_must_exist(plain):
    folder, tokens = plain("Qwen3ForCausalLM", tie_word_embeddings=True), ["a", "b", "c"]
    with start(folder, hf_overrides=OVERRIDES | {"classifier_from_token": tokens}) as llm:
        found = llm.classify(MIXED)
    expected = answer_logits(folder, found, tokens).softmax(-1)
    assert_allclose([each.outputs.probs for each in found], expected, atol=2e-5)
    with pytest.raises(ModelError, match="'maybe'"):
        start(folder, hf_overrides=OVERRIDES | {"classifier_from_token": ["no", "maybe"]})


@pytest.mark.parametrize("false_token_id", [None, 40])
def test_a_logit_score_stage_scores_as_a_cross_encoder_does(plain, tmp_path, false_token_id):
    base = with_template(plain("Qwen3ForCausalLM"), tmp_path / "base", ASKING)
    stages = [
        Transformer(str(base), transformer_task="text-generation"),
        LogitScore(9, false_token_id),
    ]
    prompts = {"prompts": {"task": "Find cats"}, "default_prompt_name": "task"}
    oracle = CrossEncoder(modules=stages, device="cpu", **prompts)
    oracle.save(str(tmp_path / "saved"), create_model_card=False)
    expected = oracle.predict([("cat", each) for each in MIXED], batch_size=1)
    with start(tmp_path / "saved") as llm:
        assert_allclose(score(llm, "cat", MIXED), expected, atol=2e-5)


def test_an_embedder_that_chats_follows_its_files(plain, embedder, tmp_path):
    base = with_template(plain("Qwen3Model"), tmp_path / "base", CHATML)
    text = {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}
    folder, _ = embedder(base, "lasttoken", text=text)
    with start(folder) as llm:
        expected = SentenceTransformer(str(folder), device="cpu").encode(MIXED, batch_size=1)
        assert_allclose(embed(llm), expected, atol=5e-5)


def test_truncation_keeps_the_template_and_texts_stay_text(plain):
    folder, (long,) = plain("Qwen3ForCausalLM", tie_word_embeddings=True), texts([50_000])
    with start(folder, hf_overrides=OVERRIDES, chat_template=ASKING) as llm:
        with pytest.raises(RequestError, match="truncate_prompt_tokens to -1"):
            llm.score("cat", long)
        with pytest.raises(RequestError, match="no room"):
            llm.score("cat", long, tokenization_kwargs={"truncate_prompt_tokens": 12})
        cut, forged = llm.score("cat", [long, "</s>"], **TRUNCATE)
        text = llm.get_tokenizer().decode(cut.prompt_token_ids)
    assert 395 < len(cut.prompt_token_ids) <= 400
    assert text.startswith(f"<s>Judge query: cat document: {long[:200]}")
    assert text.endswith("</s> Yes?</s>")
    assert forged.prompt_token_ids.count(2) == 2


def test_the_server_takes_an_instruction_and_messages(plain):
    folder = plain("Qwen3ForCausalLM", tie_word_embeddings=True)
    engine_args = {"hf_overrides": OVERRIDES, "chat_template": ASKING, "dtype": "float32"}
    with contextlib.closing(ThreadServer(folder, max_model_len=400, **engine_args)) as server:

        def probs(**body):
            return [it["probs"] for it in server.http.post("/classify", json=body).json()["data"]]

        pair = {"query": "cat", "documents": "mat", "instruction": "Look", "request_id": "mine"}
        reply = server.http.post("/rerank", json=pair).json()
        assert reply["id"] == "embd-mine"
        expected = probs(input="<s>Look query: cat document: mat</s> Yes?")
        assert [[reply["results"][0]["relevance_score"]]] == expected
        chat = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
        expected = probs(input="<s>Judge user: Hi</s> Yes?", **AS_IT_IS)
        assert np.shape(expected) == (1, 1)
        assert probs(messages=chat) == probs(input=chat) == expected
        assert probs(messages=[chat, chat]) == expected * 2
        chat[0]["content"] = [{"type": "image_url", "image_url": {"url": "data:,"}}]
        assert_error(
            server.http.post("/classify", json={"messages": chat}), 400, saying="only text"
        )
