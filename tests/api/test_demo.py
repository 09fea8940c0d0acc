import pytest

from support.runs import files_of

SHORT = ["--set", "train={steps: 80, seq_len: 32, batch_tokens: 256}", "--set", "model={layers: 1, hidden: 64}"]
SHORT += ["--set", "tokenizer=bytes", "--set", "evaluate.tokens=4k"]


@pytest.mark.slow
def test_the_demo_beats_a_unigram_model_and_is_not_trained_twice(cli, tmp_path):
    first = cli("demo", tmp_path, "--json", *SHORT).json
    assert first["outcome"]["status"]["validation_loss"] < first["unigram_loss"] - 0.4

    checkpoints = files_of(tmp_path / "run/checkpoints")
    again = cli("demo", tmp_path, *SHORT)
    assert "Try next" in again.out
    assert "Step" not in again.err
    assert files_of(tmp_path / "run/checkpoints") == checkpoints


def test_the_demo_overwrites_nothing(cli, tmp_path):
    (tmp_path / "demo.yaml").write_text("mine")
    assert cli("demo", tmp_path).code == 2
    assert files_of(tmp_path) == {"demo.yaml": b"mine"}
