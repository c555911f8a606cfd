"""What a study needs of the hardware: forecasts, plans and the benchmark."""
