"""Checkpoints: one safetensors file per device, and a strategy file that says what each holds.

As in MindSpore's names, a *rank* here is the number of a device, and a *stage* a pipeline position.
"""
