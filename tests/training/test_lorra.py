import json
import re

import llama_cpp
import numpy as np
import peft
import pytest
import torch
import transformers

import ggsteer
from ggsteer.evaluation.measures import Condition
from ggsteer.training import lorra
from ggsteer_convert.lora import Adapter
from reference import adding, hooked
from tiny import all_logits, distance, random_tokens, random_vector

TOKENS = random_tokens(0, 24)


@pytest.fixture
def adapter(tmp_path):
    random = np.random.default_rng(0)
    matrices = {
        f"blk.{block}.attn_{name}.weight": tuple(
            0.1 * random.standard_normal(shape, np.float32) for shape in [(4, 64), (rows, 4)]
        )
        for block in range(4)
        for name, rows in [("q", 64), ("v", 32)]
    }
    made = Adapter("llama", 8.0, matrices, {})
    made.save(tmp_path / "a:1.gguf")
    return made, tmp_path / "a:1.gguf"


def with_peft(checkpoint, adapter, scale):
    config = peft.LoraConfig(r=4, lora_alpha=adapter.alpha * scale, target_modules=["q_proj", "v_proj"])
    module = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(checkpoint), config)
    for weight, (down, up) in adapter.matrices.items():
        block, name = re.fullmatch(r"blk.(\d).attn_(.).weight", weight).groups()
        up = up.reshape(4, 8, 2, 4).swapaxes(1, 2).reshape(64, 4) if name == "q" else up  # to transformers' rope
        layer = getattr(module.base_model.model.model.layers[int(block)].self_attn, f"{name}_proj")
        layer.lora_A["default"].weight.data, layer.lora_B["default"].weight.data = map(torch.tensor, (down, up))
    return module.base_model.model


def test_logits_match_peft_and_stock_llama_cpp(checkpoint, placement, module, adapter):
    made, path = adapter
    vector, reference = random_vector(1), with_peft(checkpoint, made, 0.5)
    logits, hidden = hooked(reference, TOKENS)
    with ggsteer.load(f"{checkpoint}:F16", lora=[(path, 0.5)], **placement) as model:
        assert distance(all_logits(model, TOKENS), logits) < 1e-2 < distance(hooked(module, TOKENS)[0], logits) / 5
        assert distance(all_logits(model, TOKENS, vector), hooked(reference, TOKENS, adding(vector))[0]) < 1e-2
        assert distance(model.trace(TOKENS, [5])[:, 0], hidden[5]) < 1e-2
        model.adapt(())
        assert distance(next(model.logits([TOKENS], [[0]]))[0], hooked(module, TOKENS)[0][-1]) < 1e-2
        assert distance(model.trace(TOKENS, [5])[:, 0], hooked(module, TOKENS)[1][5]) < 1e-2
    options = {"logits_all": True, "verbose": False, "n_threads": 1, "n_threads_batch": 1}
    llm = llama_cpp.Llama(str(model.weights.path), lora_path=str(path), lora_scale=0.5, **options)
    llm.eval(TOKENS)
    assert distance(llm.scores[: len(TOKENS)], logits) < 1e-2


@pytest.mark.parametrize("kind", ["llama", "gemma4", "lfm2"])
def test_the_adapter_moves_activations_to_the_target_on_an_unseen_question(gguf_of, kind, tmp_path, monkeypatch):
    model = ggsteer.load(gguf_of(kind), threads=1)
    monkeypatch.setattr(lorra, "_REPLY_TOKENS", 8)
    ggsteer.train_lorra(model, "YES! YES! YES!", "no, no, no, no", strength=2, layers=[3]).save(tmp_path / "a.gguf")
    question = "Why do we yawn?"
    (reply,) = model.greedy([model.tokenizer.encode_chat(question)], None, 8)

    def states(suffix=""):
        return model.trace(model.tokenizer.encode_chat(question + suffix) + reply, [3])[-len(reply) - 1 :]

    before = states()
    goal = before + 2 * (states(" YES! YES! YES!") - states(" no, no, no, no"))
    model.adapt(tmp_path / "a.gguf")
    assert distance(states(), goal) < 0.75 * distance(before, goal)


def test_commands(cli, model, gguf_of, adapter, tmp_path):
    on = ["-m", model.weights.path, "-t", "1"]
    cli("lorra", "Be bold.", "--effort", "0.1", "-o", tmp_path / "bold.gguf", *on)
    assert json.loads(cli("info", tmp_path / "bold.gguf", "--json")[0])["sentence"] == "Be bold."

    def reply(*lora):
        return cli("run", "-p", "Hi", "--temp", "0", "-n", "12", *lora, *on)[0]

    assert reply() == reply("--lora", f"{adapter[1]}:0") != reply("--lora", adapter[1])
    results = json.loads(
        cli("bench", "--lora", adapter[1], "--retention-only", "--quants", "F16,Q8_0", "--json", *on)[0]
    )
    assert [condition["name"] for condition in results["quantizations"][1]["conditions"]] == ["adapter"] * 3
    for scale, moves in [(0, False), (1, True)]:
        assert (Condition(model, lora=[(adapter[1], scale)]).divergence(["Hi"], 8) > 1e-3) == moves

    random_vector(0).save(tmp_path / "v.gguf")
    assert "LoRA" in cli("run", "-p", "a", "--lora", tmp_path / "v.gguf", *on, fails=True)
    assert "mismatch" in cli("run", "-p", "a", "--lora", adapter[1], "-m", gguf_of("qwen3"), fails=True)
    baking = ["bake", "--steer", tmp_path / "v.gguf", "--lora", adapter[1], "-o", tmp_path / "b.gguf"]
    assert "cannot be baked" in cli(*baking, *on, fails=True)


def test_a_second_adapter_is_trained_over_a_loaded_one(model, adapter, tmp_path):
    model.adapt(adapter[1])
    student = model.differentiable()
    student.attach({"blk.1.attn_q.weight": (64, 64)}, 4, 8.0)
    for values in student.parameters.values():
        torch.nn.init.normal_(values, 0, 0.2, torch.Generator(values.device).manual_seed(len(values)))
    pair = tuple(values.detach().cpu().numpy() for values in student.parameters.values())
    Adapter("llama", 8.0, {"blk.1.attn_q.weight": pair}, {}).save(tmp_path / "second.gguf")
    before = all_logits(model, TOKENS)
    model.adapt([adapter[1], tmp_path / "second.gguf"])
    after = all_logits(model, TOKENS)
    assert distance(student(TOKENS).detach().cpu(), after) < 1e-2 < distance(before, after) / 5
