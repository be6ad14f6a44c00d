"""torchtitan's TOML, in and out."""
