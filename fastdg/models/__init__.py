"""Backbones, the classifier around them, and what is done to a network as a whole."""
