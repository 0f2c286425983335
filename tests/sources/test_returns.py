"""Dividing a timed run among its sources."""

from collections import Counter

from fuzzer.sources.generator import Selection
from fuzzer.sources.mixer import Mixer
from fuzzer.sources.prospects import Prospects


def test_a_pass_gets_more_cases_if_they_are_cheap_or_find_something(runner):
    seconds = {"batch_relu": 0.02, "batch_tanh": 0.5, "batch_sigmoid": 0.5}
    mixer, counts = Mixer(runner, Selection(passes=tuple(seconds), families=("siblings",))), Counter()
    mixer.prospects = Prospects()
    for number in range(300):
        (aim,) = (made := mixer.case(0, number)).aims
        counts[aim] += 1
        mixer.returns.note(made.sources, 0.5 * (aim == "batch_sigmoid"), seconds[aim])
    assert min(counts["batch_relu"], counts["batch_sigmoid"]) > 2 * counts["batch_tanh"] > 0
