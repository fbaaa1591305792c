"""Quantizes the weights as they load. A checkpoint that is already quantized needs no option."""

from demo import complete, model_argument

from snugllm import LLM

llm = LLM(model=model_argument("meta-llama/Llama-3.1-8B-Instruct"), quantization="fp8")
output = complete(llm, "The capital of France is")
