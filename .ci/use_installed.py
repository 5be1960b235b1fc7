"""Use an installation that has no extras: run the README's first example, import everything."""

import doctest
import re
import sys
from importlib import import_module
from importlib.resources import files
from pathlib import Path


class NearlyEqual(doctest.OutputChecker):
    """Training gives slightly other scores on another processor."""

    def check_output(self, want: str, got: str, optionflags: int) -> bool:
        score = re.compile(r"\d\.\d+")
        if score.sub("#", want).split() != score.sub("#", got).split():
            return False
        pairs = zip(score.findall(want), score.findall(got), strict=True)
        return all(abs(float(a) - float(b)) < 0.015 for a, b in pairs)


def run_first_example(readme: Path) -> None:
    examples: list[doctest.Example] = []
    for piece in doctest.DocTestParser().parse(readme.read_text(encoding="utf-8")):
        if isinstance(piece, doctest.Example):
            examples.append(piece)
        elif examples and piece.strip():
            break
    runner = doctest.DocTestRunner(NearlyEqual())
    failed, attempted = runner.run(doctest.DocTest(examples, {}, readme.name, str(readme), 0, None))
    if failed or not attempted:
        sys.exit(f"{failed} of the {attempted} statements of the README's first example failed.")


def check_contents() -> None:
    package = import_module("skunderspec")
    for name in [*package.__all__, "datasets", "metrics", "model_selection"]:
        getattr(package, name)
    if not files(package).joinpath("py.typed").is_file():
        sys.exit("py.typed was not installed.")


def check_that_plotting_names_its_extra() -> None:
    try:
        import_module("skunderspec.plotting").ReliabilityDisplay.from_predictions(
            [0, 1], [0.2, 0.8], groups=["a", "a"]
        )
    except ImportError as error:
        if "[plot]" not in str(error):
            raise
    else:
        sys.exit("Plotting should have asked for the plot extra.")


if __name__ == "__main__":
    run_first_example(Path(sys.argv[1]))
    check_contents()
    check_that_plotting_names_its_extra()
    print("It works.")
