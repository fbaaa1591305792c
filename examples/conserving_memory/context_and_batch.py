"""Bounds the KV cache by the length of the context and the size of the batch."""

from demo import ask, model_argument, picture

from snugllm import LLM

llm = LLM(model=model_argument("adept/fuyu-8b"), max_model_len=2048, max_num_seqs=2)
output = ask(llm, "Generate a coco-style caption.\n", picture(640, 480))
