"""Finding a transformers model's blocks."""

import transformers

import tiny
from ggsteer.backends.torch.hooks import blocks_of


def test_a_vision_tower_is_not_taken_for_the_language_model():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    vision = transformers.CLIPVisionConfig(num_hidden_layers=tiny.BLOCKS, **sizes)
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny.llama_config())
    module = transformers.LlavaForConditionalGeneration(config)
    assert blocks_of(module) is module.model.language_model.layers
