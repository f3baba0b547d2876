"""The shipped configs. `--config=NAME[:ARGUMENT]` calls `get_config` in NAME.py."""
