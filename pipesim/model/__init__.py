"""What a model is made of. No hardware and no times."""
