"""Draw images/run.png from the run that `lrctl demo` steers: python docs/draw_run.py"""

from pathlib import Path

from lrd.ctl.display.story import Story
from lrd.ctl.host.sandbox import sandbox

if __name__ == "__main__":
    with sandbox() as box:
        Story(box).tell()
        print(box.lrctl("plot", "--output", str(Path(__file__).parent / "images" / "run.png")))
