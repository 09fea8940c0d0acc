"""Exit codes tell a supervisor what a schedule knows."""

import pickle

import pytest

from milepost.core import errors
from milepost.flows import server

CODES = {
    errors.MilepostError: 3,
    errors.DamagedError: 3,
    errors.DamagedCheckpointError: 3,
    errors.DivergedError: 3,
    errors.DoesNotFitError: 3,
    errors.BadInputError: 2,
    server.PrefectLoginError: 2,
    errors.StoreError: 1,
    errors.UnreachableError: 1,
    errors.DeviceError: 1,
    errors.TrainerError: 1,
    server.PrefectUnavailableError: 1,
    errors.BusyError: 75,
    errors.FencedError: 75,
    errors.MachineError: 75,
}


def kinds_of(kind):
    return {kind}.union(*map(kinds_of, kind.__subclasses__()))


@pytest.mark.parametrize("kind", CODES)
def test_each_kind_of_error_has_its_documented_exit_code(kind):
    assert kind("A cause.", "A remedy.").exit_code == CODES[kind]


def test_a_schedule_tries_again_after_exactly_the_codes_that_a_supervisor_does():
    for kind in kinds_of(errors.MilepostError):
        error = kind.__new__(kind)
        assert error.is_transient == (error.exit_code in (1, 75)), kind


def test_an_error_never_quotes_a_secret_in_a_url():
    error = errors.StoreError("403, url='https://cdn/a?Policy=hunter2'. Or at http://hunter2@host/b.", "Try again.")
    assert error.cause == "403, url='https://cdn/a?***'. Or at http://***@host/b."
    assert b"hunter2" not in pickle.dumps(error)
