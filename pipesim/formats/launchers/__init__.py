"""Programs that drive Megatron under names and defaults of their own."""
