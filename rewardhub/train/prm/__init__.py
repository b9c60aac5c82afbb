"""Training a step classifier on rated steps."""
