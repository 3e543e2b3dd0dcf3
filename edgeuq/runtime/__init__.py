"""Scoring on the device: sessions, preprocessing, batching and the predictor."""
