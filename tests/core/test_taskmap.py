from collections import Counter
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from rota.core.state.taskmap import TaskMap
from rota.model.jobs.tasks import Phase, TaskState

TASK_STATES = st.builds(
    TaskState, st.sampled_from([Phase.READY, Phase.FAILED, Phase.SUCCEEDED]), st.integers(0, 1)
)


@given(
    st.lists(st.integers(1, 6) | st.tuples(st.integers(0, 40), st.integers(1, 9), TASK_STATES), max_size=40)
)
def test_it_behaves_like_a_list_and_its_changes_rebuild_it(steps):
    tasks, plain, stored = TaskMap(), [], {}
    for step in steps:
        if isinstance(step, int):
            tasks.extend(step)
            plain += [TaskState(Phase.READY)] * step
        elif plain:
            first = step[0] % len(plain)
            stop = min(first + step[1], len(plain))
            tasks.set(first, stop, step[2])
            plain[first:stop] = [step[2]] * (stop - first)
        changes = tasks.take_changes(1)
        stored = {first: run for first, run in stored.items() if first not in changes.merged} | dict(
            changes.runs
        )

        assert [tasks[position] for position in range(tasks.total)] == plain
        assert +Counter(tasks.counts) == Counter(state.phase for state in plain)
        assert all(left[2] != right[2] for left, right in pairwise(tasks.runs()))
        assert TaskMap(sorted(stored.items()), len(plain)).runs() == tasks.runs()
        if tasks.counts[Phase.READY]:
            assert tasks.first_ready()[0] == [state.phase for state in plain].index(Phase.READY)
