"""distilgpt2 on ndflow and on transformers."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

MODEL, PROMPT, TOKENS = "distilbert/distilgpt2", "The history of computing begins with", 48
CALLS = 4


def with_ndflow(prompt: str, beams: int) -> Callable[[], list[int]]:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    from examples import gpt2

    files = (hf_hub_download(MODEL, name) for name in ("config.json", "model.safetensors"))
    model = gpt2.Model(*map(Path, files))
    tokens = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).encode(prompt).ids
    return lambda: gpt2.decode(model, tokens, TOKENS, beams).tolist()


def with_transformers(prompt: str, beams: int) -> Callable[[], list[int]]:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval()
    inputs = transformers.AutoTokenizer.from_pretrained(MODEL)(prompt, return_tensors="pt")
    options = {"max_new_tokens": TOKENS, "num_beams": beams, "do_sample": False}
    options["pad_token_id"], start = model.config.eos_token_id, inputs.input_ids.shape[1]
    return lambda: model.generate(**inputs, **options)[0, start:].tolist()


def decoding(library: str, beams: int) -> list[float]:
    """Return the milliseconds for each new token in the best call, and then the tokens."""
    run = (with_ndflow if library == "ndflow" else with_transformers)(PROMPT, beams)
    times = []
    for _ in range(CALLS):
        start = time.perf_counter()
        tokens = run()
        times.append(time.perf_counter() - start)
    return [1000 * min(times) / len(tokens), *tokens]
