"""The score that a course's contestants must reach."""

import hashlib
import json
from pathlib import Path

from benchmarks import emulation, report
from benchmarks.contestants import Contestant
from benchmarks.courses import mlp
from benchmarks.courses.base import Course
from benchmarks.courses.text import TextCourse

POOLED_LOSSES = Path("runs", "benchmarks", "pooled.json")
"""By course, text and seed. Delete it after changing a course."""


def target(course: Course) -> float:
    if isinstance(course, TextCourse):
        return pooled_loss(course) * (1 + course.slack)
    return mlp.TARGET


def pooled_loss(course: TextCourse) -> float:
    """Of one process that trains on all sites' batches together."""
    text = hashlib.sha256(b"".join(part.numpy().tobytes() for part in course.tokens)).hexdigest()
    key = f"{course.name}, text {text[:12]}, seed {course.seed}"
    if key not in _saved():
        report.progress(f"Training the pooled run of {key}")
        pooled = Contestant("ddp", course.rate, course.pooled_steps)
        loss = course.score(emulation.train(course, pooled))
        POOLED_LOSSES.parent.mkdir(parents=True, exist_ok=True)
        POOLED_LOSSES.write_text(json.dumps(_saved() | {key: loss}, indent=1) + "\n")
    return _saved()[key]


def _saved() -> dict[str, float]:
    return json.loads(POOLED_LOSSES.read_text()) if POOLED_LOSSES.exists() else {}
