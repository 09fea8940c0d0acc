from unittest.mock import patch

import pytest

from milepost.core.config import Config
from milepost.model.training.hardware import detect

BASE = {"run": "run", "data": {"train": "text"}, "train": {"steps": 1, "batch_tokens": 8192}}


def config_of(**model):
    return Config.model_validate(BASE | {"model": {"vocab_size": 4096} | model, "hardware": {"device": "cpu"}})


@pytest.mark.parametrize(
    ("native", "hidden", "expected"), [(True, 128, "bf16"), (True, 64, "fp32"), (False, 768, "fp32")]
)
def test_a_cpu_uses_bf16_only_where_it_is_native_and_pays(native, hidden, expected):
    with patch("torch.cpu._is_avx512_bf16_supported", return_value=native):
        assert detect(config_of(hidden=hidden)).precision == expected


def test_a_long_run_is_compiled_and_a_resume_keeps_the_choice():
    with patch("shutil.which", return_value="c++"):
        short, long = (detect(config_of(), total_steps=steps) for steps in (100, 100_000))
        assert (short.compile, long.compile) == (False, True)
        assert not detect(config_of(), short, total_steps=100_000).compile


def test_a_compiled_cpu_takes_more_rows_at_once_since_it_keeps_less_of_each():
    with patch("shutil.which", return_value="c++"):
        eager, compiled = (detect(config_of(size="small"), total_steps=steps) for steps in (0, 100_000))
    assert compiled.micro_batch_rows > eager.micro_batch_rows
