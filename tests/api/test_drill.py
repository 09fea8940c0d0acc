from milepost import api
from milepost.api.drilling import _compare
from support.runs import write_config


def test_a_drill_kills_a_scratch_copy_and_finds_it_identical(prefect, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    found = api.drill(write_config(tmp_path), kills=1, chunk_steps=4, seed=0, scratch=scratch)
    assert found.identical
    assert len(found.steps_lost) == 1
    assert found.steps_lost[0] <= 4
    assert list(scratch.iterdir()) == []
    assert not (tmp_path / "run").exists()


def test_a_drill_names_the_first_step_that_differs(quick, tmp_path):
    api.train(one := write_config(tmp_path / "one"))
    api.train(other := write_config(tmp_path / "other"), stop_after_steps=9)
    api.rollback(other, skip_batches=1)
    api.train(other)
    found = _compare(one, other, 40, 5, [])
    assert (found.identical, found.first_difference) == (False, 10)
