"""What is measured of predictions. `table.py` lists the metrics."""
