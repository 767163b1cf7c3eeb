"""Made-up hosts, GPUs and models under the real agent, worker service and gateway, for `stoker up --simulate`."""
