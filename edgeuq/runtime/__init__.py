"""Scoring on the device: the predictor, its plans, the engine and the devices."""
