import random

from fuzzer.campaign.guidance import EPOCH, Guidance, Memory, Temper
from fuzzer.sources.generator import Genome

COUNT = 8 * EPOCH


def parents(order):
    """Every 50th case reaches something rare. `order` picks which running case ends next."""
    guidance, running, chosen = Guidance(0.5, Memory(), named=True), [], []
    while len(chosen) < COUNT:
        if guidance.is_ready(len(chosen)) and len(running) < 40:
            running.append(len(chosen))
            chosen.append(guidance.parent(0, len(chosen)))
        else:
            position = running.pop(order(len(running)))
            guidance.learn(position, Genome((position,), ()), ["rare" if position % 50 == 0 else "common"])
    return chosen


def test_parents_do_not_depend_on_the_order_in_which_cases_end():
    assert parents(lambda count: 0) == parents(random.Random(1).randrange)


def test_what_is_rare_is_preferred_and_fresh_cases_go_on():
    chosen = parents(lambda count: 0)
    relatives = [genome.form[0] for genome in chosen if genome]
    assert sum(position % 50 == 0 for position in relatives) > 0.8 * len(relatives) > 0
    assert chosen.count(None) > COUNT // 3


def test_no_line_of_relatives_crowds_out_the_others():
    """Relatives always make the pass fire, and one fresh case in ten does."""
    guidance, lines = Guidance(0.65, Memory(), named=True), []
    for position in range(20 * EPOCH):
        parent = guidance.parent(0, position)
        genome = Genome((*parent.form[:2], position), ()) if parent else Genome((position, position), ())
        guidance.learn(position, genome, ["fired"] if parent or position % 10 == 0 else [])
        lines += [parent.form[0]] if parent else []
    assert len(set(lines[-100:])) > 20


def test_fresh_cases_outweigh_a_poor_lead_only_until_the_goal_is_reached():
    def relatives(feature):
        guidance = Guidance(1.0, Memory(), named=True, temper=Temper(8, fresh_weight=100.0, goal="altered"))
        chosen = []
        for position in range(200):
            chosen.append(guidance.parent(0, position))
            guidance.learn(position, Genome((position,), ()), [feature])
        return sum(map(bool, chosen[100:]))

    assert (relatives("entered"), relatives("altered")) == (0, 100)
