"""The watchdog's judgements, on made-up readings and a clock that the test turns."""

import traceback

import pytest

from unbroken.launch.watchdog.stalls import StallMonitor
from unbroken.launch.watchdog.stragglers import Stragglers
from unbroken.monitoring.activity import Activity, Reading
from unbroken.monitoring.events import Warned


def reading(activity, step=5, exchanges=9, is_first=False, file="recipe.py", marks=None):
    stack = [traceback.FrameSummary(file, 3, "loss", line="wait()")]
    marks = hash((activity, step)) if marks is None else marks
    return Reading(activity, step, is_first, marks, exchanges, 0, 0.0, stack)


WAITING = reading(Activity.EXCHANGE, exchanges=10)


class Watch:
    def __init__(self, hang_timeout=1800):
        self.now, self.events, self.notices = 0, [], []
        self.monitor = StallMonitor(
            hang_timeout, self.events.append, self.notices.append, lambda: self.now
        )

    @property
    def warnings(self):
        return [event.text for event in self.events if isinstance(event, Warned)]

    def hold(self, seconds, *readings, is_stopping=False):
        """Returns after how long the monitor gave up, if it did."""
        for second in range(seconds + 1):
            for rank, each in enumerate(readings):
                self.monitor.note(rank, f"node{rank}", each)
            self.hang = self.monitor.check(is_stopping)
            if self.hang:
                return second
            self.now += 1
        return None


def test_the_worker_that_the_others_wait_for_is_named_with_its_stack_and_then_given_up():
    watch, group = Watch(), (WAITING, reading(Activity.FETCH), WAITING)
    watch.hold(19, *group)
    assert watch.warnings == []
    assert watch.hold(2000, *group) == 1800 - 20
    (warning,) = watch.warnings
    assert "Worker 1 on node1 made no progress for 20 s in fetch at step 6." in warning
    assert 'File "recipe.py", line 3, in loss' in warning
    assert (watch.hang.rank, watch.notices[0].worker, watch.notices[1:]) == (1, 1, [None])


def test_what_the_run_has_shown_is_no_stall_but_its_compiling_does_not_count():
    watch = Watch()
    watch.hold(200, reading(Activity.COMPUTE, step=0, is_first=True))
    watch.hold(200, reading(Activity.PREVIEW, step=5, is_first=True))
    watch.hold(400, reading(Activity.PREVIEW, step=10))
    assert watch.warnings == []
    watch.hold(25, reading(Activity.COMPUTE, step=11))
    watch.hold(1, reading(Activity.COMPUTE, step=12))
    assert len(watch.warnings) == 1
    assert watch.events[-1].text == "Worker 0 goes on, after 25 s."


def test_slow_work_is_killed_once_and_a_lasting_hang_three_times():
    watch = Watch(hang_timeout=10)
    previews = [reading(Activity.PREVIEW, step) for step in (5, 5, 10, 15)]
    assert [watch.hold(35, preview) for preview in previews] == [10, None, None, None]
    ends = [(watch.hold(999, reading(Activity.FETCH)), watch.hang.is_hopeless) for _ in range(3)]
    assert ends == [(10, False), (40, False), (160, True)]


def test_a_long_wait_is_no_stall_of_the_exchange_once_the_last_worker_joins():
    watch = Watch(hang_timeout=100)
    for marks in range(30):
        assert not watch.hold(5, WAITING, reading(Activity.VALIDATION, marks=marks))
    assert watch.hold(200, WAITING, WAITING) == 100
    assert ["the network" in warning for warning in watch.warnings] == [True]


def test_a_collective_in_the_recipe_is_named_as_such():
    watch = Watch()
    watch.hold(20, reading(Activity.COMPUTE, file="/x/torch/distributed/c10d.py"), WAITING)
    assert "a collective that the recipe calls" in watch.warnings[0]


@pytest.mark.parametrize(
    ("timeout", "stalled"),
    [
        (10, reading(Activity.START, step=None, is_first=True)),
        (10, reading(Activity.COMPUTE, file="/lib/bdb.py")),
        (None, reading(Activity.COMPUTE)),
    ],
)
def test_loading_data_a_debugger_and_a_run_with_no_timeout_are_left_alone(timeout, stalled):
    assert Watch(timeout).hold(5000, stalled) is None


@pytest.mark.parametrize(
    ("stalled", "seconds"),
    [
        (reading(Activity.COMPUTE), 20),
        (reading(Activity.START, step=None, is_first=True), 120),
        (reading(Activity.SAVE), 600),
    ],
)
def test_a_stop_ends_any_stall(stalled, seconds):
    assert Watch(None).hold(5000, stalled, is_stopping=True) == seconds


@pytest.mark.parametrize(
    ("paces", "named"),
    [
        (lambda second: [0.1, 0.1, 0.2], [2]),
        (lambda second: [0.2, 0.1], [0]),
        (lambda second: [0.1, 0.12], []),
        (lambda second: [0.001, 0.004], []),  # too small a share of the step
        (lambda second: [0.1, 0.3 if second % 40 < 10 else 0.1], []),
    ],
)
def test_a_steadily_slow_worker_is_named_once(paces, named):
    events, totals, second = [], [0.0] * 3, 0
    stragglers = Stragglers(events.append, lambda: second)
    for second in range(200):
        for rank, pace in enumerate(paces(second)):
            totals[rank] += 4 * pace
            counted = Reading(Activity.COMPUTE, 0, False, 0, 0, 4 * second, totals[rank], [])
            stragglers.note(rank, "node", counted)
        stragglers.check()
    assert [int(event.text.split()[1]) for event in events] == named
