"""Finding where a run or a recipe goes wrong, in one process and without changing it."""
