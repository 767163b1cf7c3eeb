"""Load for `stoker bench` and `stoker up --traffic`.

What to send and when: `schedule`, `profiles`, `arrivals`. Sending it: `endpoint`, `open_loop`, `closed_loop`.
What came of it: `sse`, `reply`, `summary`, `table`. Scripts start from `bench.run_bench`.
"""
