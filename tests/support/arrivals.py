"""Background load: at a steady rate however the fleet is doing, or from clients that wait for each answer."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

_MOST_AT_ONCE = 48


@contextmanager
def arriving(ask, per_s):
    """Calls `ask` with 0, 1, 2 and on, and yields the list of what it returns. No call may fail."""
    answers, stop, room = [], threading.Event(), threading.Semaphore(_MOST_AT_ONCE)

    def one(number):
        try:
            answers.append(ask(number))
        finally:
            room.release()

    def send(pool):
        numbers, sent = itertools.count(), []
        while not stop.wait(1 / per_s):
            if room.acquire(blocking=False):
                sent.append(pool.submit(one, next(numbers)))
        return sent

    with ThreadPoolExecutor(_MOST_AT_ONCE + 1) as pool:
        sender = pool.submit(send, pool)
        try:
            yield answers
        finally:
            stop.set()
        for each in sender.result():
            each.result()


@contextmanager
def repeating(ask, clients, pause_s=0.0):
    """Each client calls `ask` with its number, over and over. Yields the list of answers. No call may fail."""
    answers, stop = [], threading.Event()

    def client(number):
        while not stop.wait(pause_s):
            answers.append(ask(number))

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, number) for number in range(clients)]
        try:
            yield answers
        finally:
            stop.set()
        for each in running:
            each.result()
