"""The adapter: a process that stands where our engine would, in front of a vLLM, SGLang or llama.cpp server."""
