"""Training a cascade, level by level."""
