"""`lrctl demo`."""

import click


@click.command()
def demo() -> None:
    """Train a small network at a rate that is too high, and rescue it with lrctl and a signal file.

    It needs no set-up and no download. It starts a daemon of its own in a temporary folder, leaves yours
    alone, and removes everything at the end.
    """
    from lrd.ctl.display.story import Story
    from lrd.ctl.host.sandbox import sandbox

    with sandbox() as box:
        Story(box).tell()
