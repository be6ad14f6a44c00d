"""The look of all pictures, and those that several reports draw."""
