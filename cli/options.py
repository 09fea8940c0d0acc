"""Arguments that several commands share, each declared once with its help."""

from typing import Annotated

from cyclopts import Parameter

Switch = Annotated[bool, Parameter(show_default=False)]
"""An option without a value. Its help is in the command's docstring."""
Repeated = Annotated[list[str] | None, Parameter(json_list=False)]
"""An option that may be given several times. A value in brackets is not read as JSON."""

Target = Annotated[str, Parameter(help="A config file, or a run.")]
Run = Annotated[str, Parameter(help="A run's folder or bucket URL, or its config file.")]
Checkpoint = Annotated[str, Parameter(help="RUN for its latest, RUN@1200, RUN@best, RUN@average or RUN@1200:average.")]
Set = Annotated[
    list[str] | None, Parameter(name="--set", help="Change a setting, as in train.steps=100.", json_list=False)
]
Json = Annotated[bool, Parameter(name="--json", help="Print one JSON value.", show_default=False)]
Amend = Annotated[bool, Parameter(help="Accept and record a change that affects the result.", show_default=False)]
TakeOver = Annotated[bool, Parameter(help="Take the run from a process that is still alive.", show_default=False)]
Device = Annotated[str, Parameter(help="auto, cpu, cuda, mps or xla.")]
TrustCode = Annotated[
    bool,
    Parameter(
        help="Allow stored code of a network or a task to run, and a stored export to write here.", show_default=False
    ),
]
