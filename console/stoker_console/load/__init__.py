"""Load for `stoker bench` and `stoker up --traffic`.

What to send and when: `schedule`, `profiles`, `arrivals`. Sending it: `endpoint`, `open_loop`, `closed_loop`.
What came of it: `sse`, `reply`, `summary`, `spread`, `table`. Scripts start from `bench.run_bench`.
A trace: `trace_file` reads it, and `replay` fits it to a `target` with `trace_times`, `trace_lengths` and
`trace_prompts`. `prefix_reuse` gives its ceiling.
"""
