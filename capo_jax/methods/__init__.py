"""The methods that an experiment compares. `table.py` lists them, and `method.py` says what one is."""
