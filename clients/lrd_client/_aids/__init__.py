"""The training aids: rate finder, EMA, optimizer builder and keyframe scheduler. None needs a daemon."""
