"""`lrctl demo`."""

import click


@click.command()
def demo() -> None:
    """Mend a run whose rate is too high with lrctl and a signal file. Then watch another rescue itself.

    It needs no set-up and no download. It starts a daemon of its own in a temporary folder, leaves yours
    alone, and removes everything at the end.
    """
    from lrd.ctl.display.story import Story
    from lrd.ctl.host.sandbox import sandbox

    with sandbox() as box:
        Story(box).tell()
