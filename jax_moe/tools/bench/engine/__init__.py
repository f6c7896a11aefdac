"""The benchmark of the engine, beside vLLM."""
