"""What the contestants of a race train."""

import argparse
from pathlib import Path

from benchmarks.courses.base import Course
from benchmarks.courses.mlp import Mlp
from benchmarks.courses.text import DistilGpt2, Transformer

COURSES: dict[str, type[Course]] = {kind.name: kind for kind in (Mlp, Transformer, DistilGpt2)}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--course", choices=COURSES, default="mlp", help="default: mlp")
    parser.add_argument(
        "--data",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="Fashion-MNIST's folder, or one text to split, or a text for each site",
    )


def chosen(parser: argparse.ArgumentParser, given: argparse.Namespace) -> list[Course]:
    """The course that the options name, once for each of their seeds."""
    try:
        return [COURSES[given.course](tuple(given.data or ()), seed) for seed in given.seeds]
    except (ValueError, OSError) as error:
        parser.error(str(error))
