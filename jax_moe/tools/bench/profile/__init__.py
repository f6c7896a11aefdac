"""Profiles that divide a step's GPU time among the model's parts."""
