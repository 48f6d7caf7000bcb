import time


def until(condition, timeout=30, between=None):
    """The first true value of `condition()`. `between` runs after each miss."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        if between:
            between()
        time.sleep(0.002)
    return value
