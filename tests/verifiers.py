"""Verifiers for whole runs. Worker processes import this file, so it imports nothing heavy."""

import time


def always_right(completion, ground_truth):
    return True


def always_wrong(completion, ground_truth):
    return False


def right_when_odd(completion, ground_truth):
    return sum(map(ord, completion)) % 2


def slow(completion, ground_truth):
    time.sleep(0.5)
    return right_when_odd(completion, ground_truth)


def not_a_number(completion, ground_truth):
    return float("nan")
