from types import SimpleNamespace

import pytest
from transformers import Gemma3Config, GenerationConfig, GPT2Config, LlamaConfig, MambaConfig, XLNetConfig

from rewardhub.models.loading import end_token_ids, stated_window


@pytest.mark.parametrize(
    ("config", "window"),
    [
        (LlamaConfig(max_position_embeddings=77), 77),
        (GPT2Config(n_positions=77), 77),
        (Gemma3Config(text_config={"max_position_embeddings": 77}), 77),
        (XLNetConfig(), None),
        (MambaConfig(), None),
    ],
)
def test_the_window_is_found_wherever_an_architecture_states_it(config, window):
    assert stated_window(config) == window


@pytest.mark.parametrize(
    ("own", "generation", "ends"),
    [
        (2, GenerationConfig(eos_token_id=[7, 2, 5]), [2, 5, 7]),
        (2, GenerationConfig(eos_token_id=0), [0, 2]),
        (2, None, [2]),
        (None, GenerationConfig(), []),
    ],
)
def test_end_tokens_come_from_both_the_tokenizer_and_the_generation_config(own, generation, ends):
    assert end_token_ids(SimpleNamespace(eos_token_id=own), generation) == ends
