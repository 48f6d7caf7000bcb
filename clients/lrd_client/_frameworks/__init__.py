"""Each framework's own means to save, evaluate and stop, for its callback. None imports its framework."""
