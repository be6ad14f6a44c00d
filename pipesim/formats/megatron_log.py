from pipesim.formats.megatron.log import read_log

__all__ = ["read_log"]
