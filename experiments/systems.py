"""The systems that compare.py can run, and the paper's published rows for them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import baselines
import train
from uxrec_extras.runs.extended import ExtendedRun


@dataclass(frozen=True)
class System:
    settings: dict[str, Any]  # these define the system, so flags do not change them
    defaults: dict[str, Any] = field(default_factory=dict)  # flags override these
    make_run: Callable[[train.Settings], train.Run] = ExtendedRun
    init_from: str = ""  # the system whose weights it starts from
    same_epoch_as: str = ""  # the system whose best epoch it keeps
    omitted_scores: tuple[str, ...] = ()


def define_baseline(model_class: type[baselines.Baseline], **model_options: int) -> System:
    defaults = dict(model_class.published_settings, epochs=100)
    return System(
        dict(FIXED, rating_weight=defaults.pop("rating_weight")),
        defaults,
        functools.partial(baselines.BaselineRun, model_class=model_class, **model_options),
        omitted_scores=("ppl",),  # it is on their own, smaller vocabulary
    )


PAPER = dict(recipe="paper")  # under Eq. 10, unless --weighting names another
EQ_10 = dict(PAPER, weighting="uncertainty", rating_weight=1.0)
FIXED = dict(EQ_10, weighting="fixed")
NO_RATING, PEPLER_WEIGHT = dict(FIXED, rating_weight=0.0), dict(FIXED, rating_weight=0.01)
PEPLER_DEFAULTS = dict(adam_eps=1e-6)
RANKING_SCORES = "hr10", "ndcg10", "coverage"  # of uxrec's ranker, which no baseline has
# The ablations share one stopping rule: the text loss, which is the one that all six have.
ABLATIONS = {
    "eq10": EQ_10,
    "eq9": dict(EQ_10, weighting="kendall"),
    "fixed-1": FIXED,
    "fixed-0.01": PEPLER_WEIGHT,
    "no-rating": NO_RATING,
    "frozen": dict(EQ_10, freeze_lm=True),
}
SYSTEMS = {
    "att2seq": define_baseline(baselines.Att2Seq),
    "nrt": define_baseline(baselines.NRT),
    "peter": define_baseline(baselines.PETER),
    "pepler-prompts": System(
        dict(NO_RATING, freeze_lm=True),
        PEPLER_DEFAULTS,
        baselines.PromptTuningRun,
        omitted_scores=RANKING_SCORES,
    ),
    "pepler": System(
        NO_RATING, PEPLER_DEFAULTS, init_from="pepler-prompts", omitted_scores=RANKING_SCORES
    ),
    "pepler-mf": System(PEPLER_WEIGHT, PEPLER_DEFAULTS, omitted_scores=RANKING_SCORES),
    "paper": System(PAPER),
    "two-stage": System(PAPER, init_from="pepler-mf"),
    "two-stage-control": System(PEPLER_WEIGHT, init_from="pepler-mf", same_epoch_as="two-stage"),
    "default": System(dict(recipe="default", epochs=1)),
} | {name: System(dict(settings, select="text")) for name, settings in ABLATIONS.items()}
SAMPLED = "sampled"  # the run of `paper`, decoded at --temperature
TABLE_SYSTEMS = "att2seq nrt peter pepler-mf paper two-stage two-stage-control default".split()

# Table III of Peng et al. (2024), in the order of metrics.TABLE_III. That its PEPLER row is
# pepler-mf, and its own row two-stage, is an inference: see docs/method.md.
PUBLISHED = {
    "yelp": {
        "att2seq": (2.25, 0.05, 0.05, 10.25, 0.54, 17.13, 11.44, 12.72, 1.49, 1.13, 1.16),
        "nrt": (1.67, 0.20, 0.12, 10.92, 0.60, 16.73, 11.91, 12.89, 1.63, 1.21, 1.26),
        "peter": (1.62, 0.15, 0.15, 10.74, 0.63, 16.18, 11.90, 12.63, 1.60, 1.32, 1.28),
        "pepler-mf": (1.66, 0.30, 0.27, 11.70, 0.75, 17.52, 12.85, 13.72, 1.86, 1.45, 1.48),
        "two-stage": (1.59, 0.30, 0.34, 11.10, 0.72, 17.88, 12.49, 13.52, 1.89, 1.38, 1.44),
    },
    "tripadvisor": {
        "att2seq": (4.74, 0.02, 0.05, 15.20, 0.96, 18.74, 16.42, 16.38, 2.42, 2.32, 2.19),
        "nrt": (6.07, 0.01, 0.02, 13.76, 0.80, 19.01, 14.57, 15.58, 2.10, 1.59, 1.68),
        "peter": (3.62, 0.05, 0.09, 15.13, 1.00, 18.30, 16.15, 16.00, 2.24, 2.23, 2.06),
        "pepler-mf": (2.89, 0.21, 0.21, 16.02, 1.15, 19.52, 16.31, 16.69, 2.53, 2.32, 2.22),
        "two-stage": (1.92, 0.57, 0.50, 15.33, 1.08, 18.29, 15.62, 15.66, 2.25, 2.07, 1.98),
    },
    "amazon": {
        "att2seq": (2.64, 0.05, 0.04, 12.07, 0.73, 18.35, 12.86, 14.14, 2.01, 1.56, 1.61),
        "nrt": (2.71, 0.09, 0.04, 12.06, 0.69, 17.17, 13.15, 13.83, 1.94, 1.68, 1.64),
        "peter": (2.16, 0.20, 0.09, 11.75, 0.89, 16.51, 13.10, 13.55, 1.96, 1.76, 1.68),
        "pepler-mf": (2.18, 0.35, 0.24, 13.46, 1.02, 18.30, 14.37, 14.92, 2.29, 1.92, 1.90),
        "two-stage": (1.95, 0.53, 0.41, 14.07, 1.28, 18.43, 14.96, 15.28, 2.75, 2.32, 2.30),
    },
}
