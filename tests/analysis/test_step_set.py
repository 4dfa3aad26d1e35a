import random

import numpy as np

from nbprof.analysis.step_set import StepSet
from nbprof.units import format_steps


def test_ranges_answer_as_the_steps_written_out_would():
    draw = random.Random(0)
    for _ in range(500):
        edges = sorted(draw.sample(range(60), 2 * draw.randint(0, 12)))
        first, end = np.array(edges[::2], int), np.array(edges[1::2], int)
        bounds = [draw.choice([None, draw.randint(-70, 70), 10**30]) for _ in range(2)]
        wanted = range(60)[slice(*bounds, draw.choice([1, 1, 2, 7, -1, -3, 10**30]))]
        steps = [step for row in map(range, first, end) for step in row if step in wanted]
        found = StepSet(first, end - first).within(wanted)
        assert (np.flatnonzero(found.holds(range(-1, 62))) - 1).tolist() == steps
        assert (len(found), str(found)) == (len(steps), format_steps(steps))
