"""scripts/reproduce.py: trains a run again, from the code and the configs that it has kept."""
