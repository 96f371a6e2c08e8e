import gguf
import pytest

import ggsteer
import tiny
from ggsteer import Error
from ggsteer.core.probabilities import divergence
from reference import stock_logits
from tiny import all_logits, distance, random_tokens, random_vector

TOKENS = random_tokens(0, 16)
VECTOR = random_vector(1, range(tiny.BLOCKS))


def assert_bakes(source, output, tolerance=1e-2):
    with ggsteer.load(source, threads=1) as model:
        original = model.weights.path.read_bytes()
        ggsteer.bake(model, 0.5 * VECTOR, output)
        steered = all_logits(model, TOKENS, 0.5 * VECTOR)
        assert (
            distance(stock_logits(output, TOKENS), steered) < tolerance < distance(all_logits(model, TOKENS), steered)
        )
        assert model.weights.path.read_bytes() == original
        return model.weights.path


@pytest.mark.parametrize("kind", ["llama", "mistral3", "granite"])
def test_stock_llama_cpp_gives_the_steered_logits(gguf_of, tmp_path, kind):
    assert_bakes(gguf_of(kind), tmp_path / "baked.gguf")


def test_a_bias_that_is_there_is_added_to_and_nothing_is_requantized(tmp_path):
    import transformers

    config = transformers.GPT2Config(vocab_size=260, n_embd=64, n_layer=6, n_head=4, bos_token_id=257, eos_token_id=259)
    original = assert_bakes(tiny.write_checkpoint(tmp_path, config), tmp_path / "baked.gguf", tolerance=3e-2)
    before, after = (
        {t.name: t.data.tobytes() for t in gguf.GGUFReader(p).tensors} for p in (original, tmp_path / "baked.gguf")
    )
    assert {name for name in after if before[name] != after[name]} == {f"blk.{n}.ffn_down.bias" for n in range(6)}


def test_a_split_model_becomes_one_file(tmp_path):
    tiny.write_gguf(tmp_path / "m.gguf", "llama", split_max_tensors=20)
    assert_bakes(tmp_path / "m-00001-of-00003.gguf", tmp_path / "baked.gguf")


@pytest.mark.filterwarnings("ignore:It steers less exactly")
@pytest.mark.parametrize("quantization", ["F16", "Q4_0"])
def test_an_update_is_merged_where_no_bias_is_read(tmp_path, quantization):
    source = tiny.write_checkpoint(tmp_path, tiny.llama_config("Olmo2Config"))
    vector, baked = random_vector(1, range(1, 5)), tmp_path / "baked.gguf"
    with ggsteer.load(f"{source}:{quantization}", threads=1) as model:
        ggsteer.bake(model, vector, baked, device="cpu")
        tokens, original = model.tokenizer.encode_chat("Which river is the longest?"), model.weights.path
    steered, plain = stock_logits(original, tokens, vector), stock_logits(original, tokens)
    assert divergence(steered, stock_logits(baked, tokens)).mean() < 0.15 * divergence(steered, plain).mean()
    before, after = ({t.name: t.data.tobytes() for t in gguf.GGUFReader(p).tensors} for p in (original, baked))
    assert {name for name in after if before[name] != after[name]} == {f"blk.{n}.ffn_down.weight" for n in range(1, 5)}
    assert baked.stat().st_size <= 1.15 * original.stat().st_size


def test_a_copy_that_does_not_steer_is_not_written(gguf_of, tmp_path, monkeypatch):
    monkeypatch.setattr("ggsteer_convert.bake.Source.biases", lambda source, directions: {})
    with ggsteer.load(gguf_of("llama")) as model, pytest.raises(Error, match=r"would leave 100\.0%"):
        ggsteer.bake(model, VECTOR, tmp_path / "baked.gguf")
    assert not list(tmp_path.iterdir())


def test_command(gguf_of, tmp_path, cli):
    VECTOR.save(tmp_path / "v.gguf")
    command = ["bake", "-m", gguf_of("llama"), "--steer", f"{tmp_path / 'v.gguf'}:0.5", "-o"]
    cli(*command, tmp_path / "my model.gguf")
    source, template = (tmp_path / "my model.Modelfile").read_text().splitlines()
    assert source == 'FROM "./my model.gguf"'
    assert '{{ "<|im_start|>system\\x0a" }}{{ .System }}{{ "<|im_end|><|im_start|>user\\x0a" }}' in template
    assert "original" in cli(*command, gguf_of("llama"), fails=True)
    assert "would be lost" in cli(*command, gguf_of("mistral3"), fails=True)
    cli(*command, tmp_path / "my model.gguf")  # one that was baked may be baked over
    assert "also an input" in cli(*command, tmp_path / "v.gguf", fails=True)
