"""Patching each of GPT-2's heads on the indirect-object task, beside the same done with hooks in transformers."""

import runpy
from pathlib import Path

import numpy as np
import torch
import transformers

import ggsteer
from common import print_row, seconds

GPT2 = "openai-community/gpt2"
PROMPTS = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "name_movers.py"))["prompts"]()


@torch.no_grad()
def with_hooks() -> np.ndarray:
    module = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    clean, corrupted, right, wrong = (
        torch.tensor(transformers.AutoTokenizer.from_pretrained(GPT2)(each).input_ids) for each in PROMPTS
    )
    projections, seen = [block.attn.c_proj for block in module.transformer.h], []

    def score(texts: torch.Tensor) -> float:
        logits = module(texts).logits[:, -1]
        return float((logits.gather(1, right) - logits.gather(1, wrong)).mean())

    hooks = [each.register_forward_pre_hook(lambda _, x: seen.append(x[0])) for each in projections]
    best = score(clean)
    for hook in hooks:
        hook.remove()
    worst, effects = score(corrupted), np.zeros((12, 12))
    for layer, head in np.ndindex(12, 12):
        own, given = torch.arange(768) // 64 == head, seen[layer]
        with projections[layer].register_forward_pre_hook(lambda _, x, own=own, given=given: given.where(own, x[0])):
            effects[layer, head] = (score(corrupted) - worst) / (best - worst)
    return effects


def main() -> None:
    found = {}
    runs = {"transformers, by hooks": with_hooks}
    model = ggsteer.load(f"{GPT2}:Q8_0")
    for method in ("activation", "attribution"):
        runs[f"Q8_0, {method}"] = lambda how=method: ggsteer.patch(model, *PROMPTS, method=how).effects
    print_row("", "the three largest", "correlation with the hooks", "largest difference", "seconds")
    for name, run in runs.items():
        took = seconds(lambda name=name, run=run: found.update({name: run()}))
        effects, expected = found[name].ravel(), next(iter(found.values())).ravel()
        top = ", ".join(f"{n // 12}.{n % 12} ({effects[n]:.0%})" for n in np.argsort(-effects)[:3])
        print_row(
            name,
            top,
            f"{np.corrcoef(effects, expected)[0, 1]:.4f}",
            f"{abs(effects - expected).max():.3f}",
            f"{took:.0f}",
        )


if __name__ == "__main__":
    main()
