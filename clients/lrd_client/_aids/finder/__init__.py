"""The rate finder. `find` runs a sweep and undoes it, and `sweep` judges its losses."""
