"""The engine's path for models that give vectors: embedders, classifiers and rerankers."""
