import pytest

from stoker_core.protocol import Role
from stoker_fleet.planning.fit import fit
from support.simulator import simulate


def test_workers_report_the_steps_and_fetches_that_they_made():
    async def scenario(world):
        prefill, decode = await world.add(Role.PREFILL), await world.add(Role.DECODE)
        await world.ask(world.prompt(40), max_tokens=20)
        prompts, streams = prefill.report.step_totals, decode.report.step_totals
        assert (prompts.sums[1], prompts.stream_steps, prompts.fetched_tokens) == (40, 0, 0)
        assert (streams.prompt_steps, streams.stream_steps, streams.fetched_tokens) == (0, 19, 40)
        assert streams.fetch_s > 0
        assert fit(streams).fixed_s == pytest.approx(decode.report.busy_s / 19, rel=0.01)

    simulate(scenario)
